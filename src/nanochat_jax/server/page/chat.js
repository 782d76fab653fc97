// The page's state, and what each control does to it.
import { Locked, answer, describeModel, setKey } from "./api.js";
import * as store from "./store.js";
import { button, drawTurn, element, inspectTokens, isSend } from "./view.js";

const $ = (id) => document.getElementById(id);
const [log, input, settings] = [$("log"), $("input"), $("settings")];
const fields = settings.elements;
const SAMPLING = ["temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "max_tokens", "seed"];
const REMEMBERED = [...SAMPLING, "system", "theme"];
const narrow = matchMedia("(max-width: 56rem)");

let chat;
let pending = null; // aborts the reply under way

const newId = () => `${Date.now().toString(36)}${Math.random().toString(36).slice(2, 6)}`;
const blankChat = () => ({ id: newId(), mode: fields.mode.value, turns: [] });

function report(error) {
  $("problem").textContent = error instanceof TypeError ? "The server can't be reached." : error?.message ?? "";
  if (error instanceof Locked) lock(true);
}

function lock(isLocked) {
  $("unlock").hidden = !isLocked;
  $("form").hidden = isLocked;
  (isLocked ? $("key") : input).focus();
}

// Draws a chat, and returns the function that updates its last turn.
function open(next) {
  chat = next;
  fields.mode.value = chat.mode;
  fields.system.disabled = chat.mode !== "chat";
  input.placeholder = chat.mode === "chat" ? "Say something" : "Start a text, and the model goes on";
  const views = chat.turns.map((turn, place) =>
    drawTurn(turn, chat.mode, { resend: (text) => ask(text, place), isLast: place === chat.turns.length - 1 }));
  log.replaceChildren(...views.map((view) => view.node));
  log.scrollTop = log.scrollHeight;
  drawHistory();
  return views.at(-1)?.update;
}

function leaveFor(next) {
  if (!(pending && next.id === chat.id)) { // the stored copy lacks the reply under way
    pending?.abort();
    report(null);
    open(next);
  }
  if (narrow.matches) showPanel("history", false);
  input.focus();
}

function drawHistory() {
  history.replaceState(null, "", chat.turns.length ? `#${chat.id}` : location.pathname);
  if ($("history").hidden) return;
  $("chats").replaceChildren(...store.listChats().map((saved) => {
    const title = saved.turns[0].question.trim() || "(no prompt)";
    const link = button(title, () => leaveFor(store.loadChat(saved.id) ?? saved));
    link.setAttribute("aria-current", saved.id === chat.id);
    const remove = button("×", () => {
      store.deleteChat(saved.id);
      if (saved.id === chat.id) {
        chat.isDeleted = true; // or the reply under way would save it again
        leaveFor(blankChat());
      }
      drawHistory();
      $("toggle-history").focus();
    });
    remove.setAttribute("aria-label", `Delete ${title}`);
    return element("li", "", link, remove);
  }));
}

// Sends a message in place of the turn at `place` and those after it.
async function ask(question, place) {
  if (pending || (chat.mode === "chat" && !question.trim())) return;
  if (!settings.checkValidity()) {
    showPanel("settings", true);
    return settings.reportValidity();
  }
  const before = chat;
  const isNew = place === before.turns.length;
  const turn = { question, pieces: [], tokens: 0 };
  // It becomes another chat if it would overwrite later turns, or what another tab has added.
  const isStale = (store.loadChat(before.id) ?? before).changed > before.changed;
  const id = isStale || place < before.turns.length - 1 ? newId() : before.id;
  const asked = { ...before, id, turns: [...before.turns.slice(0, place), turn] };
  const sampling = Object.fromEntries(
    SAMPLING.filter((name) => fields[name].value).map((name) => [name, fields[name].valueAsNumber]));
  if (isNew) input.value = "";
  report(null);
  const update = open(asked);
  setPending(new AbortController());
  input.focus();
  update(true);
  const keep = () => {
    asked.changed = Date.now();
    return asked.isDeleted || store.saveChat(asked);
  };
  addEventListener("pagehide", keep);
  try {
    let isDue = false; // tokens can come much faster than frames
    for await (const _ of answer(asked.turns, asked.mode, fields.system.value, sampling, pending.signal)) {
      if (!isDue) requestAnimationFrame(() => { isDue = false; following(() => update(Boolean(pending))); });
      isDue = true;
    }
  } catch (error) {
    if (error.name !== "AbortError") report(error);
  }
  removeEventListener("pagehide", keep);
  setPending(null);
  following(() => update(false));
  if (turn.pieces.length || turn.finish) {
    if (!keep()) {
      report(new Error("The browser couldn't keep this chat. If its storage is full, delete some in History."));
    }
    drawHistory();
  } else if (chat === asked) { // nothing came, so put back what there was, and the message too
    open(before);
    if (question !== before.turns[place]?.question) input.value ||= question;
  }
}

function following(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function setPending(controller) {
  pending = controller;
  $("send").textContent = pending ? "Stop" : "Send";
  log.setAttribute("aria-busy", Boolean(pending));
}

function showPanel(name, isShown) {
  if (isShown && narrow.matches) showPanel(name === "history" ? "settings" : "history", false);
  $(name).hidden = !isShown;
  $(`toggle-${name}`).setAttribute("aria-expanded", isShown);
  drawHistory();
}

function applySettings() {
  document.documentElement.style.colorScheme = fields.theme.value;
  log.classList.toggle("colours", fields.colours.checked);
  $("legend").hidden = !fields.colours.checked;
}

async function connect() {
  try {
    const model = await describeModel();
    $("about").textContent = [
      model.id,
      `context ${model.context}`,
      model.base && "base model",
      model.synthetic && "trained on synthetic stories",
    ].filter(Boolean).join(" · ");
    if (model.base && !chat.turns.length) open({ ...chat, mode: "text" });
    report(null);
    lock(false);
  } catch (error) {
    report(error);
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (pending) pending.abort();
  else ask(chat.mode === "chat" ? input.value.trim() : input.value, chat.turns.length);
});
input.addEventListener("keydown", (event) => {
  if (!isSend(event)) return;
  event.preventDefault();
  if (!pending) $("form").requestSubmit();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  connect();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && pending?.abort());
$("new").addEventListener("click", () => leaveFor(blankChat()));
for (const name of ["history", "settings"]) {
  $(`toggle-${name}`).addEventListener("click", () => showPanel(name, $(name).hidden));
}
settings.addEventListener("submit", (event) => event.preventDefault());
settings.addEventListener("change", (event) => {
  if (event.target === fields.mode) {
    pending?.abort();
    open(blankChat());
  }
  const values = Object.fromEntries(REMEMBERED.map((name) => [name, fields[name].value]));
  store.write("settings", { ...values, colours: fields.colours.checked });
  applySettings();
});
addEventListener("storage", drawHistory);
inspectTokens(log, $("detail"));

const saved = store.read("settings") ?? {};
for (const name of REMEMBERED) fields[name].value = saved[name] ?? fields[name].value;
fields.colours.checked = Boolean(saved.colours);
applySettings();
open(store.loadChat(location.hash.slice(1)) ?? blankChat());
connect();
