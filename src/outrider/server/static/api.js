// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const BASE_MAX_TOKENS = 256; // a base model seldom ends its text
const MARKDOWN_TIMEOUT_MS = 10_000;
const THINKING_VARIABLES = ["enable_thinking", "thinking"];

let key = "";
let hasTemplate = true;

export const setKey = (value) => (key = value);

export const continuesText = () => !hasTemplate;

// Unlike randomUUID, getRandomValues is there on plain HTTP too.
export const newSalt = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const newSeed = () => crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;

export async function modelName() {
  return (await (await call("v1/models")).json()).data[0].id;
}

/**
 * The template's variable that switches thinking, and whether it is on by default; or null if there is none.
 * A variable counts if it changes the prompt.
 */
export async function findThinkingSwitch() {
  const promptWith = async (variables) => {
    const body = { messages: [{ role: "user", content: "Hello" }], chat_template_kwargs: variables };
    return String((await (await call("v1/chat/completions/render", body)).json()).token_ids);
  };
  try {
    for (const variable of THINKING_VARIABLES) {
      const [on, off] = [await promptWith({ [variable]: true }), await promptWith({ [variable]: false })];
      if (on !== off) return { variable, isOn: (await promptWith({})) !== off };
    }
  } catch (error) {
    if (lacksTemplate(error)) hasTemplate = false;
  }
  return null;
}

const lacksTemplate = (error) => error.status === 400 && error.message.includes("has no chat template");

export async function parseMarkdown(text) {
  return (await call("page/markdown", { text }, AbortSignal.timeout(MARKDOWN_TIMEOUT_MS))).json();
}

/** Yields the events of one traced answer: one for the first token, then one for each step. */
export async function* stream(request, signal) {
  const reader = (await open(request, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let isWhole = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) break;
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data: "))) {
      isWhole = block === "data: [DONE]";
      if (isWhole) continue;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, event.error.code);
      if (event.outrider) yield event;
    }
  }
  if (!isWhole) throw new ApiError("The connection closed before the answer ended.");
}

async function open({ messages, ...options }, signal) {
  const body = { ...options, stream: true, trace: true, return_token_ids: true };
  if (hasTemplate) {
    try {
      return await call("v1/chat/completions", { ...body, messages }, signal);
    } catch (error) {
      if (!lacksTemplate(error)) throw error;
      hasTemplate = false;
    }
  }
  return call("v1/completions", { max_tokens: BASE_MAX_TOKENS, ...body, prompt: asText(messages) }, signal);
}

/** A base model's answer continues its prompt, so nothing goes between the two. */
function asText(messages) {
  return messages.map(({ role, content }, i) => (i && role !== "assistant" ? "\n\n" : "") + content).join("");
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("The server cannot be reached. Check that it is running.");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new ApiError(problem?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}
