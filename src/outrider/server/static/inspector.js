// The panel with one answer's speed and its chosen step.

import { drawBars, stepAt } from "./bars.js";
import { byId, count, dim, figure } from "./dom.js";
import { drawTree } from "./tree.js";

const REDRAW_MS = 150; // the browser may share its cores with the model
const TREE_INSET = 20; // the padding of `#tree` in the style sheet, on both sides

let shown = null; // the answer and its runs
let chosen = null; // null follows the newest step
let drawn; // the step whose tree is showing
let timer = null;

export function follow(turn) {
  shown?.runs.choose(null);
  [shown, chosen] = [turn, null];
  draw();
}

/** On a small screen, the panel is one line of figures until it is opened. */
export function setOpen(isOpen) {
  byId("inspector").classList.toggle("open", isOpen);
  byId("show-steps").setAttribute("aria-expanded", isOpen);
  byId("show-steps").textContent = isOpen ? "Close" : "Steps";
}

/** Returns whether there was an open panel to close. */
export function close() {
  const wasOpen = byId("inspector").matches(".open") && byId("show-steps").offsetParent !== null;
  if (wasOpen && byId("inspector").contains(document.activeElement)) byId("show-steps").focus();
  setOpen(false);
  return wasOpen;
}

/** Outlines the chosen step again, in a turn whose text was drawn anew. */
export function outline(turn) {
  if (turn === shown) turn.runs.choose(chosen);
}

export function refresh() {
  timer ??= setTimeout(draw, REDRAW_MS);
}

/** Rests on the step that accepted most, unless the reader has chosen one. */
export function settle(turn) {
  const { steps } = turn.answer;
  if (shown === turn && chosen === null && steps.length) {
    choose(turn, steps.reduce((best, step, i) => (step.numAccepted > steps[best].numAccepted ? i : best), 0));
  } else draw();
}

export function choose(turn, step) {
  shown?.runs.choose(null);
  [shown, chosen] = [turn, Math.max(0, Math.min(step, turn.answer.steps.length - 1))];
  draw();
  return turn.runs.choose(chosen);
}

function move(turn, by) {
  if (!turn?.answer.steps.length) return;
  const run = choose(turn, turn === shown ? current() + by : 0);
  run?.closest("details")?.setAttribute("open", "");
  run?.scrollIntoView({ block: "nearest" });
}

const current = () => chosen ?? (shown?.answer.steps.length ?? 0) - 1;

export function listenForArrows(turnAround) {
  document.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const { target } = event;
    const hasOwnUse = target.matches("input:not([type=checkbox]), pre, .table") || (target.matches("textarea") && target.value);
    if (!by || hasOwnUse || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    move(turnAround(target) ?? shown, by);
  });
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const { steps = [], tokensPerSecond, tokensPerStep, numAccepted, numTokens } = shown?.answer ?? {};
  const index = current();
  const step = steps[index];
  byId("inspector").classList.toggle("active", Boolean(shown));
  byId("speed").textContent = figure(tokensPerSecond, 1);
  byId("per-step").textContent = figure(tokensPerStep, 2);
  byId("share").textContent = figure((100 * numAccepted) / numTokens, 0, "%");
  // A screen reader should hear of the steps that its user chooses, and not of each that streams by.
  byId("step-heading").setAttribute("aria-live", chosen === null ? "off" : "polite");
  byId("step-title").textContent = !step ? "Draft tree" : index ? `Step ${index} of ${steps.length - 1}` : "First token";
  byId("step-summary").textContent = summary(step);
  dim(byId("previous"), index <= 0);
  dim(byId("next"), index >= steps.length - 1);
  if (step !== drawn) showTree(step);
  drawBars(byId("bars"), steps, index);
}

function showTree(step) {
  const [box, { scrollTop }] = [byId("tree"), byId("inspector")];
  drawn = step;
  box.replaceChildren(); // Emptied, the box has the size that the panel can give it without scrolling.
  if (step && box.clientWidth) box.append(drawTree(step, box.clientWidth - TREE_INSET, box.clientHeight - TREE_INSET));
  byId("inspector").scrollTop = scrollTop;
}

function summary(step) {
  if (!step) return "Each step's guesses appear here.";
  if (!step.tree) return "It comes from the pass that reads the prompt.";
  const numDrafts = step.tree.tokens.length - 1;
  if (!numDrafts) return "Nothing was drafted, so the pass gave one token.";
  return `${step.numAccepted} of ${count(numDrafts, "draft")} accepted: ${count(step.numTokens, "token")} from one pass.`;
}

new ResizeObserver(() => showTree(drawn)).observe(byId("inspector"), { box: "border-box" });
byId("show-steps").addEventListener("click", () => setOpen(!byId("inspector").matches(".open")));
byId("prompt").addEventListener("focus", () => setOpen(false)); // A phone's keyboard needs the room.
byId("previous").addEventListener("click", () => move(shown, -1));
byId("next").addEventListener("click", () => move(shown, 1));
byId("bars").addEventListener("click", ({ clientX }) => {
  if (shown) move(shown, stepAt(byId("bars"), shown.answer.steps, clientX) - current());
});
