// One request with speculation on and off: timed in turn, then replayed together.

import { Answer } from "./answer.js";
import { newSalt, stream } from "./api.js";
import { count, figure, html } from "./dom.js";
import { Runs } from "./runs.js";

const METHOD =
  "Timed one after the other, from first token to last, with the same seed and no memory of earlier answers. " +
  "Replayed at the recorded pace.";

export class Race {
  #lanes = [new Lane("Speculation on", true), new Lane("Speculation off", false)];
  #ratio = html("strong", { class: "ratio" }, "Racing…");
  #verdict = html("span", { class: "verdict" }, "The sides share one engine, so they take turns.");
  #replay = html("button", { hidden: "" }, "Replay");
  #frame = 0;
  element = html(
    "section",
    { class: "race", "aria-label": "Race" },
    html("div", { class: "result" }, html("p", { role: "status" }, this.#ratio, this.#verdict), this.#replay),
    html("div", { class: "lanes" }, ...this.#lanes.map((lane) => lane.element)),
    html("p", { class: "note" }, METHOD),
  );

  async run(request, signal) {
    for (const lane of this.#lanes) await lane.record(request, signal);
    const [on, off] = this.#lanes.map((lane) => lane.answer);
    const ratio = on.tokensPerSecond / off.tokensPerSecond;
    const isSame = on.text.content === off.text.content && on.text.reasoning === off.text.reasoning;
    this.#ratio.textContent = Number.isFinite(ratio) ? `${ratio.toFixed(2)}× the speed` : "Too short to time";
    this.#verdict.textContent = isSame ? "The texts are identical." : "The texts differ.";
    this.#verdict.classList.toggle("differs", !isSame);
    this.#replay.hidden = false;
    this.#replay.addEventListener("click", () => this.#play(0));
    this.#play(matchMedia("(prefers-reduced-motion: reduce)").matches ? Infinity : 0);
  }

  #play(from) {
    cancelAnimationFrame(this.#frame);
    for (const lane of this.#lanes) lane.rewind();
    const start = performance.now();
    const tick = () => {
      const seconds = from + (performance.now() - start) / 1000;
      const isPlaying = this.#lanes.map((lane) => lane.advance(seconds)).includes(true);
      this.element.dataset.state = isPlaying ? "playing" : "finished";
      if (isPlaying && this.element.isConnected) this.#frame = requestAnimationFrame(tick);
    };
    tick();
  }
}

class Lane {
  answer = new Answer();
  #speculate;
  #runs = new Runs();
  #speed = html("span", { class: "speed" });
  #clock = html("p", { class: "note" }, "Waiting");
  #progress = html("progress", { value: 0, "aria-label": "Tokens written" });
  #numShown = 0;

  constructor(name, speculate) {
    this.#speculate = speculate;
    this.#runs.element.tabIndex = 0;
    const heading = html("h3", {}, name, this.#speed);
    const kind = speculate ? "lane on" : "lane off";
    this.element = html("div", { class: kind }, heading, this.#progress, this.#clock, this.#runs.element);
  }

  /** Draws nothing while it runs, since drawing would take time from a model on the same machine. */
  async record(request, signal) {
    this.#clock.textContent = "Timing…";
    // Under a salt of its own, a side finds no earlier answer to draft from and no cached prompt.
    const own = { ...request, speculate: this.#speculate, cache_salt: newSalt() };
    for await (const event of stream(own, signal)) this.answer.add(event);
    this.#speed.textContent = `${figure(this.answer.tokensPerSecond, 1)} tokens/s`;
    this.#clock.textContent = "Timed";
  }

  rewind() {
    this.#runs.clear();
    this.#numShown = this.#progress.value = 0;
    this.#progress.max = this.answer.numTokens;
  }

  /** Shows what had come by this time, and returns whether more is to come. */
  advance(seconds) {
    const { steps } = this.answer;
    while (steps[this.#numShown]?.seconds <= seconds) {
      const step = steps[this.#numShown++];
      this.#runs.add(step.fragments);
      this.#progress.value += step.numTokens;
      this.#runs.element.scrollTop = this.#runs.element.scrollHeight;
    }
    const hasMore = this.#numShown < steps.length;
    const time = figure(hasMore ? seconds : this.answer.seconds, 2, " s");
    this.#clock.textContent = `${count(this.#progress.value, "token")}, ${count(this.#numShown - 1, "step")}, ${time}`;
    return hasMore;
  }
}
