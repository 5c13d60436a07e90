// What every page needs: elements, requests, the beat of refreshes, and settings that survive a reload.

const PERIOD_MS = 3000;

/** Children that are strings become text, never markup. */
export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function announce(text) {
  document.getElementById("connection").textContent = text;
}

/** The body as text. An error's message is fit to show; `passing` marks one that the top bar already tells of. */
export async function get(address) {
  let response, text;
  try {
    response = await fetch(address);
    text = await response.text();
  } catch {
    response = null;
  }
  if (!response || response.status === 401) {
    const message = response
      ? "The console was restarted. Open the address that it printed."
      : "No connection. Check the ssh tunnel and tp console; this page keeps trying.";
    announce(message);
    throw Object.assign(new Error(message), { passing: true });
  }
  announce("");
  if (!response.ok) throw new Error(text);
  return text;
}

/**
 * Calls `refresh` now and every few seconds while `element` is shown, never two calls at once.
 * Returns a function that asks for a call at once.
 */
export function keepFresh(element, refresh, fail) {
  let timer, busy, again;
  async function beat() {
    clearTimeout(timer);
    if (busy) return void (again = true);
    busy = true;
    if (!document.hidden && !element.closest("[hidden]")) await refresh().catch(fail);
    timer = setTimeout(beat, again ? 0 : PERIOD_MS);
    busy = again = false;
  }
  document.addEventListener("visibilitychange", beat);
  document.addEventListener("tab", beat);
  queueMicrotask(beat);
  return beat;
}

/** Shows `text` in the element's own note, or hides the note. */
export function say(element, text) {
  const note = element.querySelector(":scope > .empty");
  note.textContent = text;
  note.hidden = !text;
}

/**
 * Settings in the browser's storage, apart for each folder of runs. A browser may refuse to keep them.
 * Several tabs share them, so each saves only what it has changed. `follow` takes over other tabs' changes.
 */
export function remembered(name, defaults) {
  const key = `tp:1:${document.documentElement.dataset.store}:${name}`;
  function stored() {
    try {
      return JSON.parse(localStorage.getItem(key)) ?? {};
    } catch {
      return {};
    }
  }
  const values = Object.assign(structuredClone(defaults), stored());
  let saved = structuredClone(values);
  function save() {
    const changes = Object.entries(values).filter(([part, value]) => JSON.stringify(value) !== JSON.stringify(saved[part]));
    saved = structuredClone(values);
    try {
      localStorage.setItem(key, JSON.stringify({ ...stored(), ...Object.fromEntries(changes) }));
    } catch {}
  }
  function follow(parts, then) {
    addEventListener("storage", (event) => {
      if (event.key !== key) return;
      const now = { ...defaults, ...stored() };
      for (const part of parts) [values[part], saved[part]] = [structuredClone(now[part]), structuredClone(now[part])];
      then();
    });
  }
  return [values, save, follow];
}

export function matcher(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}

const thousands = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export function numberText(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size >= 1e9 || (size < 1e-3 && size > 0)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return size >= 1e3 ? thousands.format(value) : String(Number(value.toPrecision(4)));
}

const clock = new Intl.DateTimeFormat("en-GB", { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

export function momentText(seconds) {
  const moment = new Date(seconds * 1000);
  return seconds == null || isNaN(moment) ? "" : clock.format(moment);
}

export const runAddress = (id) => `/runs/${encodeURIComponent(id)}`;
