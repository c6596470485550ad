// Buttons that copy text.

import { byId, html } from "./dom.js";

const SHOWN_MS = 1500;

export const copyButton = (kind, label) => html("button", { class: `quiet ${kind}`, "aria-label": label }, "Copy");

export async function copy(button, text) {
  const isCopied = await toClipboard(text);
  button.textContent = byId("announcement").textContent = isCopied ? "Copied" : "The browser refused to copy";
  setTimeout(() => {
    button.textContent = "Copy";
    byId("announcement").textContent = "";
  }, SHOWN_MS);
}

async function toClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // On plain HTTP, as from a phone on the same network, there is no navigator.clipboard.
    const focused = document.activeElement;
    const field = html("textarea", { class: "unseen", readonly: "" }, text);
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused.focus({ preventScroll: true });
    return isCopied;
  }
}
