// The conversation, and the rule that only one request runs at a time.

import { continuesText, newSalt, newSeed } from "./api.js";
import { connect, report } from "./connection.js";
import { byId } from "./dom.js";
import * as inspector from "./inspector.js";
import { readSettings } from "./settings.js";
import { Turn } from "./turn.js";

const [prompt, transcript] = [byId("prompt"), byId("transcript")];

let turns = [];
// Without a salt, the drafts that the page shows could quote other people's requests.
let salt = newSalt();
let running = null;

async function send() {
  const settings = !running && prompt.value.trim() && readSettings();
  if (!settings) return;
  const { system, ...sampling } = settings;
  const messages = [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => turn.messages),
    { role: "user", content: prompt.value },
  ];
  const turn = new Turn({ messages, ...sampling, seed: newSeed(), cache_salt: salt });
  turn.raceButton.addEventListener("click", () => runAlone((signal) => turn.race(signal)));
  prompt.value = "";
  setTurns([...turns, turn]);
  byId("turns").append(turn.element);
  transcript.scrollTop = transcript.scrollHeight;
  await runAlone((signal) => turn.write(signal));
  byId("base-note").hidden = !continuesText();
  if (!turn.answer.steps.length && turns.includes(turn)) takeBack(turn);
}

function takeBack(turn) {
  turn.element.remove();
  setTurns(turns.filter((each) => each !== turn));
  prompt.value ||= turn.prompt;
  inspector.follow(turns.at(-1) ?? null);
}

function setTurns(value) {
  turns = value;
  byId("welcome").hidden = turns.length > 0;
}

async function runAlone(work) {
  if (running) return;
  setRunning(new AbortController());
  report(null);
  try {
    await work(running.signal);
  } catch (error) {
    if (!running.signal.aborted) report(error);
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === byId(running ? "send" : "stop")) transcript.focus({ preventScroll: true });
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  // Unlike `disabled`, this leaves the keyboard's focus on the button.
  for (const turn of turns) turn.raceButton.setAttribute("aria-disabled", Boolean(running));
}

function clear() {
  running?.abort();
  salt = newSalt();
  setTurns([]);
  byId("turns").replaceChildren();
  inspector.follow(null);
  report(null);
}

/** Keeps the end of the transcript in view as it grows, unless the reader has scrolled away from it. */
function followGrowth() {
  let height = 0;
  new ResizeObserver(() => {
    if (transcript.scrollTop + transcript.clientHeight >= height - 40) transcript.scrollTop = transcript.scrollHeight;
    height = transcript.scrollHeight;
  }).observe(byId("turns"));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("examples").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  prompt.value = target.value;
  send();
});
byId("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && running?.abort());
byId("clear").addEventListener("click", clear);
inspector.listenForArrows((element) => turns.find((turn) => turn.element.contains(element)));
followGrowth();
connect();
