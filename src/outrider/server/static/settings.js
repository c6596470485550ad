// The drawer of settings, and the switches under the message box.

import { continuesText } from "./api.js";
import { byId } from "./dom.js";
import { load, save } from "./storage.js";

const form = byId("settings");
const fields = ["temperature", "max-tokens", "system", "markdown", "colour", "thinking"].map(byId);
const valueName = (field) => (field.type === "checkbox" ? "checked" : "value");

// Only what the user has changed is stored, so that the rest follows the defaults.
const changed = { ...load("settings") };
let thinking = null;

function show(isOpen) {
  form.hidden = !isOpen;
  byId("show-settings").setAttribute("aria-expanded", isOpen);
}

/** Returns whether the drawer was open. */
export function closeSettings() {
  if (form.hidden) return false;
  if (form.contains(document.activeElement)) byId("show-settings").focus();
  show(false);
  return true;
}

/** Shows the thinking switch that `findThinkingSwitch` found, if any. */
export function offerThinking(found) {
  thinking = found;
  byId("thinking-switch").hidden = !found;
  byId("thinking").checked = changed.thinking ?? found?.isOn;
}

export const wantsMarkdown = () => byId("markdown").checked && !continuesText();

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
    ...(byId("max-tokens").value && { max_tokens: byId("max-tokens").valueAsNumber }),
    ...(thinking && { chat_template_kwargs: { [thinking.variable]: byId("thinking").checked } }),
  };
}

const showColour = () => document.body.classList.toggle("coloured", byId("colour").checked);

for (const field of fields) {
  if (typeof changed[field.id] === typeof field[valueName(field)]) field[valueName(field)] = changed[field.id];
  field.addEventListener("input", () => {
    changed[field.id] = field[valueName(field)];
    save("settings", changed);
    showColour();
  });
}
showColour();
byId("show-settings").addEventListener("click", () => show(form.hidden));
form.addEventListener("submit", (event) => event.preventDefault());
