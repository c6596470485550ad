// One streamed answer: its text, its steps and when each came.

export class Answer {
  /** Entry 0 is the prompt's pass, which gives the first token and has no tree. */
  steps = [];
  fragments = [];
  text = { reasoning: "", content: "" };
  numTokens = 0;
  numAccepted = 0;
  finishReason = null;
  metrics = null;
  #start = null;
  #unplaced = [];

  /** The answer that `toStored` gave. */
  static fromStored({ steps, finishReason, decodeSeconds, fragments, numTokens }) {
    const answer = Object.assign(new Answer(), { steps, finishReason, numTokens });
    answer.metrics = { decode_seconds: decodeSeconds };
    answer.numAccepted = steps.reduce((sum, step) => sum + step.numAccepted, 0);
    answer.fragments = fragments.map(([channel, step, text, drafted]) => ({ channel, step, text, drafted }));
    for (const { channel, text } of answer.fragments) answer.text[channel] += text;
    return answer;
  }

  /** Without its steps, which take most of the room, an answer keeps only its text. */
  toStored(withSteps) {
    const { finishReason, numTokens, seconds: decodeSeconds } = this;
    const steps = withSteps ? this.steps.map(({ fragments, seconds, ...step }) => step) : [];
    const fragments = withSteps
      ? this.fragments.map(({ channel, step, text, drafted }) => [channel, step, text, drafted])
      : Object.entries(this.text).flatMap(([channel, text]) => (text ? [[channel, 0, text, false]] : []));
    return { steps, finishReason, decodeSeconds, fragments, numTokens };
  }

  /** Takes an event, and returns the fragments of text that it adds. */
  add(event) {
    const [choice] = event.choices;
    const { pieces, steps } = event.outrider;
    const index = this.steps.length;
    const tree = steps[0] ?? null;
    const numAccepted = tree?.accepted.length ?? 0;
    const numTokens = choice.token_ids.length;
    // An answer that ends on an accepted draft has no token of the model's own in its last step.
    const own = numTokens > numAccepted ? textOf(pieces.filter((piece) => !piece.drafted)) : null;

    this.#unplaced.push(...pieces.map((piece) => ({ ...piece, step: index })));
    const fragments = [
      ...this.#place("reasoning", choice.delta?.reasoning, index),
      ...this.#place("content", choice.delta?.content ?? choice.text, index),
    ];
    const now = performance.now();
    this.#start ??= now;
    this.steps.push({ tree, own, numTokens, numAccepted, fragments, seconds: (now - this.#start) / 1000 });
    this.fragments.push(...fragments);
    this.numTokens += numTokens;
    this.numAccepted += numAccepted;
    this.finishReason = choice.finish_reason;
    this.metrics = event.metrics ?? null;
    return fragments;
  }

  get seconds() {
    return this.metrics?.decode_seconds ?? this.steps.at(-1)?.seconds;
  }

  get tokensPerSecond() {
    return (this.numTokens - 1) / this.seconds;
  }

  get tokensPerStep() {
    return this.steps.length > 1 ? (this.numTokens - 1) / (this.steps.length - 1) : NaN;
  }

  /**
   * The trace has the raw text, but the reasoning parser drops markers and holds text back. So parsed text is looked up
   * in the raw text to learn which steps wrote it.
   */
  #place(channel, text, step) {
    if (!text) return [];
    this.text[channel] += text;
    const start = textOf(this.#unplaced).lastIndexOf(text);
    if (start < 0) return [{ channel, text, step, drafted: false }];
    this.#take(start);
    return this.#take(text.length).map((piece) => ({ ...piece, channel }));
  }

  #take(length) {
    const taken = [];
    while (length > 0) {
      const piece = this.#unplaced.shift();
      taken.push({ ...piece, text: piece.text.slice(0, length) });
      if (piece.text.length > length) this.#unplaced.unshift({ ...piece, text: piece.text.slice(length) });
      length -= piece.text.length;
    }
    return taken;
  }
}

const textOf = (pieces) => pieces.map((piece) => piece.text).join("");
