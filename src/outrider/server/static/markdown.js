// An answer as Markdown. The server parses it, and elements are built here from a fixed list of tags.

import { parseMarkdown } from "./api.js";
import { copy, copyButton } from "./copy.js";
import { html, patch } from "./dom.js";
import { appendRun } from "./runs.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr thead tbody tr th td em strong s code".split(" "));
// Parsing takes time from the model. So a streaming answer is parsed only this often, only after a character that can
// change its form, and only from its last blocks on.
const PAUSE_MS = 300;
const SIGNIFICANT = /[\n*_`~|)>#\\;:/-]/;
const NUM_OPEN_BLOCKS = 2; // the last block can still join the one before it, as a list's next item does

export class Markdown {
  #element;
  #onDraw;
  #letters = []; // the source's code points, in which the server counts
  #fragments = []; // for each letter, the fragment that it came in
  #starts = []; // where each drawn block starts
  #end = null; // the element that takes new text until it is parsed
  #isPlain = false;
  #isStale = false;
  #timer = null;
  #job = 0;

  constructor(element, onDraw) {
    [this.#element, this.#onDraw] = [element, onDraw];
    element.addEventListener("click", ({ target }) => {
      if (!target.matches(".copy-code")) return;
      // Pasted into a shell, a final line break would run the command.
      copy(target, target.closest(".code").querySelector("code").textContent.replace(/\n$/, ""));
    });
  }

  /** Shows new text at once, and has it parsed soon. */
  add(fragment) {
    const from = this.#letters.length;
    for (const letter of fragment.text) {
      this.#letters.push(letter);
      this.#fragments.push(fragment);
    }
    if (this.#isPlain) return appendRun(this.#element, fragment);
    this.#appendUnparsed(from);
    this.#isStale ||= !this.#starts.length || SIGNIFICANT.test(fragment.text);
    this.#schedule();
  }

  /** Parses and draws the whole text. */
  async format() {
    this.#cancel();
    this.#isPlain = false;
    if (this.#letters.length) await this.#draw(0);
  }

  showPlain() {
    this.#cancel();
    [this.#isPlain, this.#starts, this.#end] = [true, [], null];
    this.#element.classList.remove("markdown");
    this.#element.replaceChildren();
    this.#appendText(this.#element, this.#letters, 0);
    this.#onDraw();
  }

  #cancel() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#job++;
  }

  #schedule() {
    if (!this.#isStale) return;
    this.#timer ??= setTimeout(() => this.#draw(Math.max(0, this.#starts.length - NUM_OPEN_BLOCKS)), PAUSE_MS);
  }

  async #draw(numKept) {
    const [job, from, to] = [++this.#job, numKept ? this.#starts[numKept] : 0, this.#letters.length];
    const source = this.#letters.slice(from).join("");
    this.#isStale = false;
    const { blocks, error } = await parseMarkdown(source).catch((error) => ({ error }));
    if (job !== this.#job) return;
    this.#timer = null;
    // What is drawn stays when the server is lost, with the rest as plain text.
    if (error && !error.status && this.#starts.length) return;
    if (!blocks) return this.showPlain();
    this.#element.classList.add("markdown");
    patch(this.#element, blocks.map((block) => this.#build(block, from)), numKept);
    this.#starts = [...this.#starts.slice(0, numKept), ...blocks.map((block) => from + block.at)];
    this.#end = blocks.length ? openEnd(this.#element.lastChild, source) : null;
    if (this.#end && this.#end.nodeName !== "CODE" && source.endsWith(" ")) this.#appendText(this.#end, [" "], to - 1);
    this.#appendUnparsed(to);
    this.#onDraw();
    this.#schedule();
  }

  /** Text goes on in the last line or code block. A new line waits in a paragraph of its own. */
  #appendUnparsed(from) {
    let letters = this.#letters.slice(from);
    if (this.#end && !this.#end.matches("code, .unparsed") && letters.includes("\n")) {
      const length = letters.indexOf("\n");
      this.#appendText(this.#end, letters.slice(0, length), from);
      [this.#end, letters, from] = [null, letters.slice(length), from + length];
    }
    if (!this.#end) {
      const length = letters.findIndex((letter) => letter !== "\n");
      if (length < 0) return;
      this.#end = this.#element.appendChild(html("p", { class: "unparsed" }));
      [letters, from] = [letters.slice(length), from + length];
    }
    this.#appendText(this.#end, letters, from);
  }

  /** Appends letters that start at a position in the source, each in the run of the step that wrote it. */
  #appendText(parent, letters, position) {
    const fragmentAt = (i) => this.#fragments[position + i] ?? this.#fragments.at(-1);
    for (let start = 0, end = 1; start < letters.length; end++) {
      if (end < letters.length && fragmentAt(end) === fragmentAt(start)) continue;
      appendRun(parent, { ...fragmentAt(start), text: letters.slice(start, end).join("") });
      start = end;
    }
  }

  #build(node, offset) {
    const [outer, inner = outer] = elementsFor(node);
    for (const child of node.children) {
      if (Array.isArray(child)) this.#appendText(inner, [...child[0]], offset + child[1]);
      else inner.append(this.#build(child, offset));
    }
    return outer;
  }
}

/** A node's element, and the one that takes its children if that is another. */
function elementsFor({ tag, href, start, align, language }) {
  if (tag === "pre") {
    const code = html("code", {});
    const bar = html("div", { class: "code-bar" }, html("span", {}, language), copyButton("copy-code", "Copy the code"));
    return [html("div", { class: "code" }, bar, html("pre", { tabindex: 0 }, code)), code];
  }
  if (tag === "table") {
    const table = html("table", {});
    return [html("div", { class: "table", tabindex: 0, role: "group", "aria-label": "Table" }, table), table];
  }
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(href)) {
    return [html("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" })];
  }
  return [html(TAGS.has(tag) ? tag : "span", { ...(start !== undefined && { start }), ...(align && { class: align }) })];
}

/** The element in which the source's last line goes on, or null if that line has ended. */
function openEnd(block, source) {
  const last = [block, ...block.querySelectorAll("p, li, th, td, h1, h2, h3, h4, h5, h6, pre code")].at(-1);
  if (last.nodeName === "CODE") return /(^|\n)[ >]*(```|~~~)\s*$/.test(source.slice(-80)) ? null : last;
  return /\n *$/.test(source.slice(-80)) || last.nodeName === "HR" ? null : last;
}
