// What the browser keeps. Each chat has a key of its own, so that tabs don't overwrite each other.
const PREFIX = "nanochat-1:"; // the number is the version of what is stored
const CHAT = "chat:";

export function read(name) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

// Says whether it worked: storage can be full, or switched off.
export function write(name, value) {
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export const saveChat = (chat) => write(CHAT + chat.id, chat);
export const loadChat = (id) => read(CHAT + id);
export const deleteChat = (id) => localStorage.removeItem(PREFIX + CHAT + id);

export function listChats() {
  let keys = [];
  try {
    keys = Object.keys(localStorage);
  } catch {} // saving reports it
  return keys
    .filter((key) => key.startsWith(PREFIX + CHAT))
    .map((key) => read(key.slice(PREFIX.length)))
    .filter((chat) => chat?.turns?.length)
    .sort((a, b) => b.changed - a.changed);
}
