// A message and its answer in the transcript.

import { Answer } from "./answer.js";
import { stream } from "./api.js";
import { copy, copyButton } from "./copy.js";
import { count, dim, html } from "./dom.js";
import * as inspector from "./inspector.js";
import { Markdown } from "./markdown.js";
import { Race } from "./race.js";
import { Runs } from "./runs.js";
import { wantsMarkdown } from "./settings.js";

// By the server's finish reason, or by the page's own reason where the server gave none.
const ENDINGS = {
  stop: "",
  length: "cut off at the token limit",
  stopped: "stopped",
  failed: "failed",
  interrupted: "interrupted when the page closed",
};

export class Turn {
  answer = new Answer();
  runs = new Runs();
  raceButton = html("button", { class: "start-race" }, "Race with speculation off");
  retryButton = html("button", { class: "quiet retry" }, "Retry");
  #copyButton = copyButton("copy-answer", "Copy the answer");
  #actions = html("div", { class: "actions", hidden: "" }, this.#copyButton, this.retryButton, this.raceButton);
  #status = html("span", { class: "note", role: "status" }, "Reading the prompt…");
  #markdown = new Markdown(this.runs.content, () => inspector.outline(this));
  #ending = "interrupted";
  #race = null;

  /** `settings` holds the system prompt, and the fields of the request other than its messages. */
  constructor(prompt, settings) {
    [this.prompt, this.settings] = [prompt, settings];
    const reply = html(
      "div",
      { class: "reply", tabindex: 0, role: "group", "aria-label": "Answer. The arrow keys choose a step." },
      this.runs.element,
    );
    reply.addEventListener("click", ({ target }) => {
      const run = target.closest(".coloured [data-step]");
      if (!run || target.closest("a") || !this.answer.steps.length || !getSelection().isCollapsed) return;
      inspector.setOpen(true);
      inspector.choose(this, Number(run.dataset.step));
      run.scrollIntoView({ block: "nearest" });
    });
    this.#copyButton.addEventListener("click", () => copy(this.#copyButton, this.answer.text.content));
    const foot = html("div", { class: "foot" }, this.#status, this.#actions);
    this.element = html("article", {}, html("div", { class: "message text" }, prompt), reply, foot);
  }

  /** The turn that `toStored` gave, as plain text until `format` is called. */
  static fromStored({ prompt, settings, ending, answer }) {
    const turn = new Turn(prompt, settings);
    turn.answer = Answer.fromStored(answer);
    turn.#markdown.showPlain();
    turn.#show(turn.answer.fragments);
    turn.#end(ending);
    return turn;
  }

  toStored(withSteps) {
    const { prompt, settings } = this;
    return { prompt, settings, ending: this.#ending, answer: this.answer.toStored(withSteps) };
  }

  get isAnswered() {
    return this.answer.numTokens > 0;
  }

  /** A message with no answer is left out, since it may be what the server refused. */
  get messages() {
    if (!this.isAnswered) return [];
    return [
      { role: "user", content: this.prompt },
      { role: "assistant", content: this.answer.text.content },
    ];
  }

  setBusy(isBusy) {
    for (const button of [this.raceButton, this.retryButton]) dim(button, isBusy);
  }

  async format() {
    if (wantsMarkdown()) await this.#markdown.format();
    else this.#markdown.showPlain();
  }

  async write(history, signal) {
    const { answer } = this;
    inspector.follow(this);
    if (!wantsMarkdown()) this.#markdown.showPlain();
    try {
      for await (const event of stream(this.#request(history), signal)) {
        this.#show(answer.add(event));
        const status = answer.text.reasoning && !answer.text.content ? "Thinking…" : "Writing…";
        if (this.#status.textContent !== status) this.#status.textContent = status;
        inspector.refresh();
      }
    } finally {
      this.#end(answer.finishReason ?? (signal.aborted ? "stopped" : "failed"));
      inspector.settle(this);
      this.format();
    }
  }

  async race(history, signal) {
    this.#race?.element.remove();
    const race = (this.#race = new Race());
    this.element.append(race.element);
    inspector.setOpen(false);
    race.element.scrollIntoView({ block: "nearest" });
    try {
      await race.run(this.#request(history), signal);
    } catch (error) {
      race.element.remove();
      throw error;
    }
  }

  #request(history) {
    const { system, ...fields } = this.settings;
    const opening = system.trim() ? [{ role: "system", content: system }] : [];
    return { messages: [...opening, ...history, { role: "user", content: this.prompt }], ...fields };
  }

  #show(fragments) {
    for (const fragment of fragments) {
      if (fragment.channel === "reasoning") this.runs.add([fragment]);
      else {
        // The reasoning folds away when the answer starts.
        if (!this.runs.content.hasChildNodes()) this.runs.reasoning.open = false;
        this.#markdown.add(fragment);
      }
    }
  }

  #end(ending) {
    this.#ending = ending;
    const length = this.isAnswered ? count(this.answer.numTokens, "token") : "No answer";
    this.#status.textContent = [length, ENDINGS[ending] ?? ending].filter(Boolean).join(", ");
    this.#status.classList.toggle("failed", ending === "failed");
    this.element.classList.toggle("unanswered", !this.isAnswered);
    this.#copyButton.hidden = !this.answer.text.content;
    this.raceButton.hidden = !this.isAnswered;
    this.#actions.hidden = false;
  }
}
