// A step's tree as SVG. The accepted path is the top row, and a big tree scrolls once it has shrunk a little.

import { svg } from "./dom.js";

const [HEIGHT, ROW, GAP, PADDING, MARGIN] = [28, 40, 18, 8, 2];
const FONT = "13px ui-monospace, Menlo, Consolas, monospace"; // as for `.node text` in the style sheet
const LONGEST = 20;
const SIGNS = { " ": "·", "\n": "↵", "\t": "→", "\r": "\\r" };

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = FONT;

export function drawTree(step) {
  const nodes = nodesOf(step);
  const numRows = place(nodes[0], MARGIN, 0);
  const width = Math.max(...nodes.map((node) => node.x + node.width)) + MARGIN;
  const height = (numRows - 1) * ROW + HEIGHT + 2 * MARGIN;
  // The accepted path is drawn last, over the edges that branch from it.
  const edges = nodes.slice(1).sort((a, b) => isKept(a) - isKept(b));
  const drawing = svg("svg", { viewBox: `0 0 ${width} ${height}` }, ...edges.map(drawEdge), ...nodes.map(drawNode));
  drawing.style.setProperty("--width", `${width}px`);
  drawing.style.setProperty("--ratio", width / height);
  return drawing;
}

const isKept = (node) => node.kind !== "rejected";

function nodesOf({ tree, own }) {
  const { tokens, parents, accepted } = tree ?? { tokens: ["prompt"], parents: [-1], accepted: [] };
  const nodes = tokens.map((text, index) => {
    const kind = index === 0 ? "root" : accepted.includes(index) ? "accepted" : "rejected";
    return { text, index, kind, parentIndex: parents[index], children: [] };
  });
  if (own !== null) {
    nodes.push({ text: own, index: nodes.length, kind: "own", parentIndex: accepted.at(-1) ?? 0, children: [] });
  }
  for (const node of nodes.slice(1)) {
    node.parent = nodes[node.parentIndex];
    node.parent.children[isKept(node) ? "unshift" : "push"](node);
  }
  return nodes;
}

/** Puts a node on a row, with its first child beside it. Returns the first row below its subtree. */
function place(node, x, row) {
  node.label = labelOf(node.text);
  node.width = Math.max(HEIGHT, Math.ceil(ruler.measureText(node.label).width) + 2 * PADDING);
  [node.x, node.y] = [x, MARGIN + HEIGHT / 2 + row * ROW];
  if (!node.children.length) return row + 1;
  return node.children.reduce((free, child) => place(child, x + node.width + GAP, free), row);
}

function labelOf(text) {
  const escape = (letter) => SIGNS[letter] ?? `\\u{${letter.codePointAt(0).toString(16)}}`;
  const letters = [...text.replace(/[\s\p{Cc}\p{Cf}]/gu, escape)];
  return letters.length > LONGEST ? `${letters.slice(0, LONGEST - 1).join("")}…` : letters.join("") || "∅";
}

function drawEdge({ parent, x, y, kind }) {
  const [start, half] = [parent.x + parent.width, GAP / 2];
  const bend = y === parent.y ? "" : `q${half} 0 ${half} ${half}V${y - half}q0 ${half} ${half} ${half}`;
  return svg("path", { class: `edge ${kind}`, d: `M${start} ${parent.y}${bend}H${x}` });
}

function drawNode({ text, label, kind, index, parentIndex, x, y, width }) {
  const title = text ? JSON.stringify(text) : "No text: a stop token, or part of a character";
  return svg(
    "g",
    { class: `node ${kind}`, "data-node": index, "data-parent": parentIndex, transform: `translate(${x} ${y})` },
    svg("title", {}, `${title} (${kind})`),
    svg("rect", { y: -HEIGHT / 2, width, height: HEIGHT, rx: 6 }),
    svg("text", { x: width / 2 }, label),
  );
}
