// A bar for each step, as tall as the tokens that it gained.

import { svg } from "./dom.js";

const FEWEST = 40; // keeps the bars of a short answer narrow

const widthFor = (steps) => Math.max(steps.length, FEWEST);

export function drawBars(chart, steps, chosen) {
  const top = steps.reduce((most, step) => Math.max(most, step.numTokens), 4);
  const bar = (i, from, to) => (to > from ? `M${i + 0.12} ${top - to}h.76v${to - from}h-.76z` : "");
  const own = steps.map((step, i) => bar(i, 0, step.numTokens - step.numAccepted));
  const accepted = steps.map((step, i) => bar(i, step.numTokens - step.numAccepted, step.numTokens));
  chart.setAttribute("viewBox", `0 0 ${widthFor(steps)} ${top}`);
  chart.replaceChildren(
    svg("path", { class: "own", d: own.join("") }),
    svg("path", { class: "accepted", d: accepted.join("") }),
    svg("path", { class: "chosen", d: steps.length ? bar(chosen, 0, steps[chosen].numTokens) : "" }),
  );
}

export function stepAt(chart, steps, clientX) {
  const { left, width } = chart.getBoundingClientRect();
  return Math.floor(((clientX - left) / width) * widthFor(steps));
}
