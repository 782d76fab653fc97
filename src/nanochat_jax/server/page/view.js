// Draws turns. Text only ever enters the page as text nodes and attributes, so it is never markup.
const TOOL_LABELS = { python: "calculator", python_output: "result" };
const LEAST_SHOWN = 0.001; // the probability that gets the strongest colour

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function button(label, onClick, className = "quiet") {
  const node = element("button", className, label);
  node.type = "button";
  node.addEventListener("click", onClick);
  return node;
}

const percent = (p) => `${Number((100 * p).toPrecision(2))}%`;

function drawPiece({ type, text, p, top }) {
  if (type !== "text") return element("span", "tool", element("small", "", TOOL_LABELS[type]), element("code", "", text));
  const token = element("span", "token", text);
  const rivals = top.map(([rival, chance]) => `${JSON.stringify(rival)} ${percent(chance)}`);
  token.dataset.detail = `${JSON.stringify(text)} had ${percent(p)}. Likeliest: ${rivals.join(", ")}`;
  token.style.setProperty("--surprise", Math.min(1, Math.log(p) / Math.log(LEAST_SHOWN)));
  return token;
}

function summary({ tokens, seconds, finish }, isStreaming) {
  const ending = finish === "length" ? "reached its length limit" : !finish && !isStreaming && "stopped";
  const rate = tokens && `${Math.round(tokens / seconds).toLocaleString("en")} tokens/s`;
  return [`${tokens} token${tokens === 1 ? "" : "s"}`, rate, ending].filter(Boolean).join(" · ");
}

// Returns the node, and a function that brings it up to date with the turn.
export function drawTurn(turn, mode, { resend, isLast }) {
  const notice = element("p", "notice");
  const reply = element("p", "assistant");
  const figures = element("span", "figures");
  const question = element("p", mode === "chat" ? "user" : "prompt", turn.question);
  const edit = button("Edit", () => {
    const form = editor(turn.question, isLast, resend, () => {
      form.replaceWith(question);
      edit.hidden = false;
      edit.focus();
    });
    question.replaceWith(form);
    edit.hidden = true;
    form.querySelector("textarea").focus();
  });
  const footer = element("div", "footer", figures, edit);
  if (isLast) footer.append(button("Regenerate", () => resend(turn.question)));
  const node = element("article", mode, notice, element("div", "exchange", question, reply), footer);

  function update(isStreaming) {
    notice.textContent = turn.dropped ? `The ${turn.dropped} oldest messages no longer fit the context.` : "";
    reply.append(...turn.pieces.slice(reply.children.length).map(drawPiece));
    reply.classList.toggle("streaming", isStreaming);
    figures.textContent = summary(turn, isStreaming);
  }
  update(false);
  return { node, update };
}

export const isSend = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

function editor(text, isLast, resend, close) {
  const box = element("textarea", "");
  box.value = text;
  box.setAttribute("aria-label", "Edited message");
  const send = () => resend(box.value);
  box.addEventListener("keydown", (event) => {
    if (event.key === "Escape") {
      event.stopPropagation();
      close();
    }
    if (!isSend(event)) return;
    event.preventDefault();
    send();
  });
  const hint = element("span", "figures", isLast ? "" : "The later turns stay in History.");
  return element("div", "editor", box, element("div", "footer", hint, button("Cancel", close), button("Resend", send, "primary")));
}

// Shows a token's figures in `detail`, by pointer, by touch, or by the arrow keys.
export function inspectTokens(log, detail) {
  function select(token) {
    if (!token?.matches(".colours .token")) return;
    log.querySelector(".chosen")?.classList.remove("chosen");
    token.classList.add("chosen");
    detail.textContent = token.dataset.detail;
  }
  log.addEventListener("pointerover", (event) => select(event.target));
  log.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.target !== log) return;
    const tokens = [...log.querySelectorAll(".token")];
    const place = tokens.findIndex((token) => token.matches(".chosen"));
    const token = place < 0 ? tokens.at(move < 0 ? -1 : 0) : tokens[place + move];
    select(token);
    token?.scrollIntoView({ block: "nearest" });
  });
}
