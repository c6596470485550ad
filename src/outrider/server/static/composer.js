// The message box, and its Send and Stop buttons.

import { byId } from "./dom.js";
import { load, save } from "./storage.js";

const DOUBLE_TAP_MS = 300;

const box = byId("prompt");
let sentAt = -Infinity;

export const typed = () => box.value;

export function setTyped(text) {
  box.value = text;
  keep();
}

/** Takes the focus from a control that is going away. On a touch screen, the box would bring up the keyboard. */
export function takeFocus() {
  (matchMedia("(pointer: coarse)").matches ? byId("transcript") : box).focus({ preventScroll: true });
}

export function setBusy(isBusy) {
  if (document.activeElement === byId(isBusy ? "send" : "stop")) takeFocus();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

export function listen({ send, stop }) {
  byId("composer").addEventListener("submit", (event) => event.preventDefault());
  // Send and Stop take each other's place, so a double click would press both. Not every phone counts its taps.
  byId("send").addEventListener("click", ({ detail, timeStamp }) => {
    if (detail > 1) return;
    sentAt = timeStamp;
    send();
  });
  byId("stop").addEventListener("click", ({ detail, timeStamp }) => {
    const isSecondClick = detail > 1 || (detail === 1 && timeStamp - sentAt < DOUBLE_TAP_MS);
    if (!isSecondClick) stop();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
}

function keep() {
  if (!save("typed", box.value)) byId("storage-note").hidden = false;
}

box.value ||= load("typed") ?? "";
box.addEventListener("input", () => {
  sentAt = -Infinity;
  keep();
});
