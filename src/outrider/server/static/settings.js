// The drawer of sampling settings.

import { byId } from "./dom.js";

const form = byId("settings");

function show(isOpen) {
  form.hidden = !isOpen;
  byId("show-settings").setAttribute("aria-expanded", isOpen);
}

/** The settings, or null after pointing out one that is wrong. */
export function readSettings() {
  if (!form.checkValidity()) {
    show(true);
    form.reportValidity();
    return null;
  }
  return {
    system: byId("system").value,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
  };
}

byId("show-settings").addEventListener("click", () => show(form.hidden));
form.addEventListener("submit", (event) => event.preventDefault());
