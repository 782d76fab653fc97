// Talks to the server. A turn is a question with its reply, and a reply is a list of pieces:
// {type, text}, with `p` and `top` on the prose, for its probability and the likeliest tokens.
const RIVALS = 3;

export class Locked extends Error {}

let key = "";
export const setKey = (value) => { key = value; };

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Locked(key ? "That API key is wrong." : "This server needs an API key.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function describeModel() {
  return (await (await call("v1/models")).json()).data[0];
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The server stopped before the reply ended.");
}

// Neighbouring prose is joined, so that the server tokenises it as the model wrote it.
function partsOf(pieces) {
  const parts = [];
  for (const { type, text } of pieces) {
    if (type === "text" && parts.at(-1)?.type === "text") parts.at(-1).text += text;
    else parts.push({ type, text });
  }
  return parts;
}

function chatBody(turns, system) {
  const messages = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: partsOf(turn.pieces) },
  ]).slice(0, -1);
  if (system) messages.unshift({ role: "system", content: system });
  return { messages, logprobs: true, top_logprobs: RIVALS };
}

function tokenOf({ delta, text, logprobs }) {
  if (!delta) {
    const top = Object.entries(logprobs?.top_logprobs[0] ?? {}).sort((a, b) => b[1] - a[1]);
    return { text, logprob: logprobs?.token_logprobs[0], top: top.slice(0, RIVALS) };
  }
  const token = logprobs?.content[0];
  const top = (token?.top_logprobs ?? []).map((rival) => [rival.token, rival.logprob]);
  return { text: delta.content, logprob: token?.logprob, top, parts: delta.parts };
}

const probability = (logprob) => Number(Math.exp(logprob).toPrecision(3));

// Fills in the last turn, and yields whenever it has changed.
export async function* answer(turns, mode, system, sampling, signal) {
  const turn = turns.at(-1);
  const [path, ask] = mode === "chat"
    ? ["v1/chat/completions", chatBody(turns, system)]
    : ["v1/completions", { prompt: turn.question, logprobs: RIVALS }];
  const body = JSON.stringify({ ...ask, ...sampling, stream: true, stream_options: { include_usage: true } });
  const started = performance.now();
  const response = await call(path, { method: "POST", body, signal });
  turn.dropped = Number(response.headers.get("X-Dropped-Messages"));
  let unshown = 0; // the log-probability of tokens that end inside a character
  for await (const { choices: [choice], usage } of events(response)) {
    if (choice) {
      const { text, logprob, top, parts = [] } = tokenOf(choice);
      unshown += logprob ?? 0;
      turn.tokens += logprob === undefined ? 0 : 1;
      if (text) {
        const rivals = top.map(([token, value]) => [token, probability(value)]);
        turn.pieces.push({ type: "text", text, p: probability(unshown), top: rivals });
        unshown = 0;
      }
      turn.pieces.push(...parts.filter((part) => part.type !== "text"));
      turn.finish = choice.finish_reason;
    }
    turn.tokens = usage?.completion_tokens ?? turn.tokens;
    turn.seconds = (performance.now() - started) / 1000;
    yield;
  }
}
