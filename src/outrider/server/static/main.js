// The conversation, and the rule that only one request runs at a time.

import { continuesText, newSalt, newSeed } from "./api.js";
import * as composer from "./composer.js";
import { connect, report } from "./connection.js";
import { byId } from "./dom.js";
import * as inspector from "./inspector.js";
import { scrollToEnd } from "./scroll.js";
import { closeSettings, readSettings } from "./settings.js";
import { load, save } from "./storage.js";
import { Turn } from "./turn.js";

let turns = [];
// Without a salt, the drafts that the page shows could quote other people's requests.
let salt = newSalt();
let running = null;
let cleared = null; // the turns and the salt that Undo brings back

async function send() {
  const text = composer.typed();
  const turn = text.trim() && newTurn(text);
  if (!turn) return;
  const answered = ask(turn, turns);
  composer.setTyped(""); // Only now, when the turn is stored.
  await answered;
  // A message with no answer goes back to the box, unless that would overwrite newer text.
  if (turn.isAnswered || !turns.includes(turn) || composer.typed()) return;
  composer.setTyped(text);
  setTurns(without(turn));
}

/** Asks again with the present settings. The old answer comes back if no new one starts. */
async function retry(old) {
  const [before, turn] = [turns, newTurn(old.prompt)];
  if (!turn) return;
  composer.takeFocus();
  await ask(turn, without(old));
  if (turn.isAnswered || !old.isAnswered) return;
  if (turns.includes(turn)) setTurns(before);
  else if (cleared?.turns.includes(turn)) cleared.turns = before;
}

/** Null while a request runs or a setting is wrong. */
function newTurn(prompt) {
  const settings = !running && readSettings();
  return settings ? wire(new Turn(prompt, { ...settings, seed: newSeed(), cache_salt: salt })) : null;
}

function wire(turn) {
  turn.raceButton.addEventListener("click", () => runAlone((signal) => turn.race(historyOf(turn), signal)));
  turn.retryButton.addEventListener("click", () => retry(turn));
  return turn;
}

async function ask(turn, earlier) {
  setCleared(null);
  setTurns([...earlier, turn]);
  inspector.setOpen(false);
  scrollToEnd();
  await runAlone((signal) => turn.write(historyOf(turn), signal));
  byId("base-note").hidden = !continuesText();
  store();
}

const without = (turn) => turns.filter((each) => each !== turn);

const historyOf = (turn) => turns.slice(0, turns.indexOf(turn)).flatMap((each) => each.messages);

function setTurns(value) {
  showTurns(value);
  store();
}

function showTurns(value) {
  for (const turn of turns) if (!value.includes(turn)) turn.element.remove();
  turns = value;
  turns.forEach((turn, i) => {
    const there = byId("turns").children[i] ?? null;
    if (there !== turn.element) byId("turns").insertBefore(turn.element, there);
    turn.setBusy(Boolean(running));
  });
  byId("welcome").hidden = turns.length > 0;
  const last = turns.findLast((turn) => turn.answer.steps.length) ?? null;
  inspector.follow(last);
  if (last) inspector.settle(last);
}

/** Where the browser has no room for every step, the older answers are stored without theirs, and then all. */
function store() {
  const storeWithSteps = (numTurns) =>
    save("conversation", { salt, turns: turns.map((turn, i) => turn.toStored(i >= turns.length - numTurns)) });
  byId("storage-note").hidden = [turns.length, 1, 0].some(storeWithSteps);
}

function restore() {
  const stored = load("conversation");
  if (!stored) return;
  try {
    showTurns(stored.turns.map((turn) => wire(Turn.fromStored(turn))));
    salt = stored.salt;
  } catch {
    showTurns([]);
    report(new Error("The stored conversation is damaged, so a new one starts."));
  }
}

/** One at a time, and first the newest, which is in view. */
async function formatAll() {
  for (const turn of [...turns].reverse()) await turn.format();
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
  composer.setBusy(Boolean(running));
  for (const turn of turns) turn.setBusy(Boolean(running));
}

const stop = () => running?.abort();

function clear() {
  report(null);
  if (!turns.length) return;
  stop();
  setCleared({ turns, salt });
  salt = newSalt();
  setTurns([]);
  byId("announcement").textContent = "The conversation was cleared. Undo is above the message box.";
}

function undo() {
  salt = cleared.salt;
  setTurns(cleared.turns);
  composer.takeFocus();
  setCleared(null);
  scrollToEnd();
  formatAll();
}

function setCleared(value) {
  cleared = value;
  byId("cleared").hidden = !value;
  byId("announcement").textContent = "";
}

composer.listen({ send, stop });
byId("examples").addEventListener("click", ({ target }) => {
  const turn = target.value && newTurn(target.value);
  if (!turn) return;
  composer.takeFocus();
  ask(turn, turns);
});
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) closeSettings() || inspector.close() || stop();
});
byId("clear").addEventListener("click", clear);
byId("undo").addEventListener("click", undo);
byId("markdown").addEventListener("change", formatAll);
document.addEventListener("connected", formatAll);
// An answer is stored when it ends. These store one that is under way, since a hidden page may never run again.
document.addEventListener("visibilitychange", () => running && store());
window.addEventListener("pagehide", () => running && store());
inspector.listenForArrows((element) => turns.find((turn) => turn.element.contains(element)));
restore();
connect();
