// An answer's text, with a span for each step's run and its accepted drafts marked.

import { html } from "./dom.js";

export class Runs {
  #channels = { reasoning: html("div", { class: "text" }), content: html("div", { class: "text content" }) };
  #reasoning = html(
    "details",
    { class: "reasoning", open: "", hidden: "" },
    html("summary", {}, "Reasoning"),
    this.#channels.reasoning,
  );
  element = html("div", { class: "runs" }, this.#reasoning, this.#channels.content);

  add(fragments) {
    for (const { channel, step, text, drafted } of fragments) {
      const parent = this.#channels[channel];
      if (parent.lastChild?.dataset.step !== String(step)) parent.append(html("span", { "data-step": step }));
      const run = parent.lastChild;
      if (!drafted) run.append(text);
      else if (run.lastChild?.nodeName === "MARK") run.lastChild.append(text);
      // A mark that starts with a word's space seems to cling to the word before.
      else if (/^ \S/.test(text)) run.append(" ", html("mark", {}, text.slice(1)));
      else run.append(html("mark", {}, text));
      if (channel === "reasoning") this.#reasoning.hidden = false;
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
    for (const channel of Object.values(this.#channels)) channel.replaceChildren();
    this.#reasoning.hidden = true;
  }
}
