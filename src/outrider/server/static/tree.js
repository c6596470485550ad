// A step's tree as SVG. The accepted path is the top row. A branch that reaches the right edge ends in a numbered
// join, and goes on from the same number below.

import { svg } from "./dom.js";

const [HEIGHT, ROW, GAP, PADDING, MARGIN, JOIN] = [28, 36, 18, 8, 2, 20];
const PART_GAP = 0.25; // in rows
const SCALES = [1.25, 1.1, 1, 0.9, 0.8];
const FONT = "13px ui-monospace, Menlo, Consolas, monospace"; // as for `.node text` in the style sheet
const LONGEST = 20;
const SIGNS = { " ": "·", "\n": "↵", "\t": "→" };

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = FONT;

/** Draws the tree as large as fits the room. It is never wider than the room, and only a large tree is taller. */
export function drawTree(step, roomWidth, roomHeight) {
  const layouts = SCALES.map((scale) => ({ scale, ...layOut(step, roomWidth / scale) }));
  const fitting = layouts.filter(({ scale, height }) => scale * height <= roomHeight);
  const { scale, nodes, width, height } =
    fitting.find(({ isWrapped }) => !isWrapped) ?? fitting.find(({ scale }) => scale <= 1) ?? layouts.at(-1);
  // The accepted path is drawn last, over the edges that branch from it.
  const edges = nodes.filter((node) => node.parent).sort((a, b) => isKept(a) - isKept(b));
  const size = { viewBox: `0 0 ${width} ${height}`, width: scale * width };
  return svg("svg", size, ...edges.map(drawEdge), ...nodes.map((node) => (node.isJoin ? drawJoin : drawNode)(node)));
}

function layOut(step, limit) {
  const nodes = nodesOf(step);
  const waiting = [nodes[0]];
  let [row, numJoins] = [0, 0];
  while (waiting.length) {
    const first = waiting.shift();
    if (first.isJoin) first.label = first.twin.label = String(++numJoins);
    const joins = [];
    row = place(first, MARGIN, row, limit - MARGIN, joins) + PART_GAP;
    waiting.unshift(...joins);
    nodes.push(...joins.flatMap((join) => [join, join.twin]));
  }
  const width = Math.max(...nodes.map((node) => node.x + node.width)) + MARGIN;
  return { nodes, width, height: (row - PART_GAP - 1) * ROW + HEIGHT + 2 * MARGIN, isWrapped: numJoins > 0 };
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
  for (const node of nodes) {
    node.label = labelOf(node.text);
    node.width = Math.max(HEIGHT, Math.ceil(ruler.measureText(node.label).width) + 2 * PADDING);
  }
  for (const node of nodes.slice(1)) {
    node.parent = nodes[node.parentIndex];
    node.parent.children[isKept(node) ? "unshift" : "push"](node);
  }
  return nodes;
}

/** Puts a node on a row, with its first child beside it. Returns the first row below its subtree. */
function place(node, x, row, limit, joins) {
  [node.x, node.y] = [x, MARGIN + HEIGHT / 2 + row * ROW];
  if (!node.children.length) return row + 1;
  const next = x + node.width + GAP;
  const overflows = (child) => next + child.width + (child.children.length ? GAP + JOIN : 0) > limit;
  if (!node.isJoin && node.children.some(overflows)) joins.push(cut(node));
  return node.children.reduce((free, child) => place(child, next, free, limit, joins), row);
}

/** Ends a node's row with a join, and returns that join's twin, which takes over the node's children. */
function cut(node) {
  const shared = { isJoin: true, width: JOIN, kind: node.children[0].kind };
  const end = { ...shared, parent: node, children: [] };
  const start = { ...shared, twin: end, children: node.children };
  for (const child of node.children) child.parent = start;
  node.children = [end];
  return start;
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

function drawJoin({ label, x, y }) {
  return svg(
    "g",
    { class: "join", transform: `translate(${x + JOIN / 2} ${y})` },
    svg("circle", { r: JOIN / 2 }),
    svg("text", {}, label),
  );
}
