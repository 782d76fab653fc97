// Text only ever enters the page through textContent and append, so it is never markup.
const [about, log, form, input, send, fresh] = ["about", "log", "form", "input", "send", "new"].map(
  (id) => document.getElementById(id),
);
const SAMPLING = { temperature: 0.6, top_k: 50 };

let messages = [];
let pending = null; // aborts the reply under way

function show(kind, text) {
  const line = document.createElement("p");
  line.className = kind;
  line.textContent = text;
  log.append(line);
  log.scrollTop = log.scrollHeight;
  return line;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      yield JSON.parse(part.slice("data: ".length));
    }
  }
  throw new Error("The server stopped before the reply ended.");
}

async function ask(text) {
  const history = messages; // "New chat" may replace the list while the reply streams
  const question = { role: "user", content: text };
  const asked = show("user", text);
  const reply = show("assistant streaming", "");
  pending = new AbortController();
  send.textContent = "Stop";
  try {
    const response = await fetch("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ messages: [...history, question], stream: true, ...SAMPLING }),
      signal: pending.signal,
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    const dropped = Number(response.headers.get("X-Dropped-Messages"));
    if (dropped) asked.before(show("notice", `The ${dropped} oldest messages no longer fit the context.`));
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      reply.append(event.choices[0].delta.content);
      if (atEnd) log.scrollTop = log.scrollHeight;
      if (event.choices[0].finish_reason === "length") show("notice", "The reply reached its length limit.");
    }
  } catch (error) {
    if (error.name !== "AbortError") {
      show("error", error instanceof TypeError ? "The server can't be reached." : error.message);
      input.value ||= text; // so that it can be changed and sent again
    }
  }
  if (reply.textContent) history.push(question, { role: "assistant", content: reply.textContent });
  reply.classList.remove("streaming");
  pending = null;
  send.textContent = "Send";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (pending) return pending.abort();
  const text = input.value.trim();
  input.value = "";
  if (text) ask(text);
  input.focus();
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!pending) form.requestSubmit();
});

fresh.addEventListener("click", () => {
  pending?.abort();
  messages = [];
  log.replaceChildren();
  input.focus();
});

const [model] = (await (await fetch("v1/models")).json()).data;
about.textContent = [
  model.id,
  `context ${model.context}`,
  model.base && "a base model that has seen no conversations",
  model.synthetic && "trained on synthetic stories",
].filter(Boolean).join(" · ");
