// A message and its answer in the transcript.

import { Answer } from "./answer.js";
import { stream } from "./api.js";
import { count, html } from "./dom.js";
import * as inspector from "./inspector.js";
import { Race } from "./race.js";
import { Runs } from "./runs.js";

const ENDINGS = { stop: "", length: ", cut off at the token limit" };

export class Turn {
  answer = new Answer();
  runs = new Runs();
  raceButton = html("button", { class: "start-race", hidden: "" }, "Race with speculation off");
  #status = html("span", { class: "note", role: "status" }, "Reading the prompt…");
  #request;
  #race = null;

  constructor(request) {
    this.#request = request;
    this.prompt = request.messages.at(-1).content;
    const reply = html(
      "div",
      { class: "reply", tabindex: 0, role: "group", "aria-label": "Answer. The arrow keys choose a step." },
      this.runs.element,
    );
    reply.addEventListener("click", ({ target }) => {
      const run = target.closest("[data-step]");
      if (run) inspector.choose(this, Number(run.dataset.step));
    });
    const foot = html("div", { class: "foot" }, this.#status, this.raceButton);
    this.element = html("article", {}, html("div", { class: "message text" }, this.prompt), reply, foot);
  }

  get messages() {
    return [
      { role: "user", content: this.prompt },
      { role: "assistant", content: this.answer.text.content },
    ];
  }

  async write(signal) {
    const { answer } = this;
    inspector.follow(this);
    try {
      for await (const event of stream(this.#request, signal)) {
        this.runs.add(answer.add(event));
        if (answer.steps.length === 1) this.#status.textContent = "Writing…";
        inspector.refresh();
      }
    } finally {
      this.#status.textContent = count(answer.numTokens, "token") + (ENDINGS[answer.finishReason] ?? ", stopped");
      this.raceButton.hidden = false;
      inspector.settle(this);
    }
  }

  async race(signal) {
    this.#race?.element.remove();
    const race = (this.#race = new Race());
    this.element.append(race.element);
    inspector.yieldRoom();
    race.element.scrollIntoView({ block: "nearest" });
    try {
      await race.run(this.#request, signal);
    } catch (error) {
      race.element.remove();
      throw error;
    }
  }
}
