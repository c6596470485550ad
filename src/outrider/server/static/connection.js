// The model's name, the API key and errors. The key is kept in memory only.

import { modelName, setKey } from "./api.js";
import { byId } from "./dom.js";

let hasKey = false;

export function report(error) {
  const needsKey = error?.status === 401;
  const message = needsKey ? (hasKey ? "The server refused that API key." : "") : (error?.message ?? "");
  byId("error").textContent = message;
  byId("error").hidden = !message;
  if (needsKey) {
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("key").select();
  }
}

export async function connect() {
  try {
    byId("model").textContent = await modelName();
  } catch (error) {
    return report(error);
  }
  if (!byId("key-form").hidden) byId("prompt").focus();
  byId("key-form").hidden = true;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  // fetch refuses some other characters in a header, and its error would read as a server that is down.
  if (/[^ -~]/.test(key)) return report(new Error("The API key must be plain ASCII."));
  setKey(key);
  hasKey = true;
  report(null);
  connect();
});
