// The model's name, the API key and errors. The key is kept until the tab closes.

import { continuesText, findThinkingSwitch, modelName, setKey } from "./api.js";
import { byId } from "./dom.js";
import { offerThinking } from "./settings.js";
import { load, save, TAB_ONLY } from "./storage.js";

let key = load("key", TAB_ONLY) ?? "";
setKey(key);

export function report(error) {
  const needsKey = error?.status === 401;
  const message = needsKey ? (key ? "The server refused that API key." : "") : (error?.message ?? "");
  byId("error").textContent = message;
  byId("error").hidden = !message;
  if (needsKey) {
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("key").select();
  }
}

/** Learns what the server offers, and then sends the document a "connected" event. */
export async function connect() {
  try {
    byId("model").textContent = await modelName();
  } catch (error) {
    return report(error);
  }
  if (!byId("key-form").hidden) byId("prompt").focus();
  byId("key-form").hidden = true;
  if (key) save("key", key, TAB_ONLY);
  offerThinking(await findThinkingSwitch());
  byId("base-note").hidden = !continuesText();
  document.dispatchEvent(new Event("connected"));
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  // fetch refuses some other characters in a header, and its error would read as a server that is down.
  if (/[^ -~]/.test(typed)) return report(new Error("The API key must be plain ASCII."));
  setKey((key = typed));
  report(null);
  connect();
});
