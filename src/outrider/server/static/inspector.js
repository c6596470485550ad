// The panel with one answer's speed and its chosen step.

import { drawBars, stepAt } from "./bars.js";
import { byId, count, figure } from "./dom.js";
import { drawTree } from "./tree.js";

const REDRAW_MS = 150; // the browser may share its cores with the model

let shown = null; // the answer and its runs
let chosen = null; // null follows the newest step
let drawn; // the step whose tree is showing
let timer = null;

export function follow(turn) {
  shown?.runs.choose(null);
  [shown, chosen] = [turn, null];
  draw();
}

/** On a small screen, leaves the room to a race until the panel next has news. */
export function yieldRoom() {
  byId("inspector").classList.add("yielding");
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
  choose(turn, turn === shown ? current() + by : 0)?.scrollIntoView({ block: "nearest" });
}

const current = () => chosen ?? (shown?.answer.steps.length ?? 0) - 1;

export function listenForArrows(turnAround) {
  document.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const { target } = event;
    const hasOwnUse = target.matches("input, #tree") || (target.matches("textarea") && target.value);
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
  byId("inspector").className = shown ? "active" : "";
  byId("speed").textContent = figure(tokensPerSecond, 1);
  byId("per-step").textContent = figure(tokensPerStep, 2);
  byId("share").textContent = figure((100 * numAccepted) / numTokens, 0, "%");
  // A screen reader should hear of the steps that its user chooses, and not of each that streams by.
  byId("step-heading").setAttribute("aria-live", chosen === null ? "off" : "polite");
  byId("step-title").textContent = !step ? "Draft tree" : index ? `Step ${index} of ${steps.length - 1}` : "First token";
  byId("step-summary").textContent = summary(step);
  byId("previous").disabled = index <= 0;
  byId("next").disabled = index >= steps.length - 1;
  if (step !== drawn) {
    drawn = step;
    byId("tree").replaceChildren(...(step ? [drawTree(step)] : []));
    byId("tree").scrollTo(0, 0);
  }
  drawBars(byId("bars"), steps, index);
}

function summary(step) {
  if (!step) return "Each step's guesses appear here.";
  if (!step.tree) return "It comes from the pass that reads the prompt.";
  const numDrafts = step.tree.tokens.length - 1;
  if (!numDrafts) return "Nothing was drafted, so the pass gave one token.";
  return `${step.numAccepted} of ${count(numDrafts, "draft")} accepted: ${count(step.numTokens, "token")} from one pass.`;
}

byId("previous").addEventListener("click", () => move(shown, -1));
byId("next").addEventListener("click", () => move(shown, 1));
byId("bars").addEventListener("click", ({ clientX }) => {
  if (shown) move(shown, stepAt(byId("bars"), shown.answer.steps, clientX) - current());
});
