// An answer's text, with a span for each step's run and its accepted drafts marked.

import { html } from "./dom.js";

export class Runs {
  content = html("div", { class: "text content" });
  #reasoningText = html("div", { class: "text" });
  reasoning = html(
    "details",
    { class: "reasoning", open: "", hidden: "" },
    html("summary", {}, "Reasoning"),
    this.#reasoningText,
  );
  element = html("div", { class: "runs" }, this.reasoning, this.content);

  add(fragments) {
    for (const fragment of fragments) {
      const isReasoning = fragment.channel === "reasoning";
      appendRun(isReasoning ? this.#reasoningText : this.content, fragment);
      if (isReasoning) this.reasoning.hidden = false;
    }
  }

  /** Outlines a step's run, or none for null, and returns it. */
  choose(step) {
    for (const run of this.element.querySelectorAll(".chosen")) run.classList.remove("chosen");
    const runs = this.element.querySelectorAll(`[data-step="${step}"]`);
    for (const run of runs) run.classList.add("chosen");
    return runs[0];
  }

  clear() {
    this.content.replaceChildren();
    this.#reasoningText.replaceChildren();
    this.reasoning.hidden = true;
  }
}

export function appendRun(parent, { step, text, drafted }) {
  if (parent.lastChild?.dataset?.step !== String(step)) parent.append(html("span", { "data-step": step }));
  const run = parent.lastChild;
  if (!drafted) run.append(text);
  else if (run.lastChild?.nodeName === "MARK") run.lastChild.append(text);
  // A mark that starts with a word's space seems to cling to the word before.
  else if (/^ \S/.test(text)) run.append(" ", html("mark", {}, text.slice(1)));
  else run.append(html("mark", {}, text));
}
