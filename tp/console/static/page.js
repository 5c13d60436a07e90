// Every page but the matrix: tabs, fragments that stay fresh, and filters over rows. The templates ask by attribute.

import { showBands } from "./bands.js";
import { keepChoices, noteShownStep, withChoices } from "./choices.js";
import { showCurves, showHardware } from "./curves.js";
import { el, get, keepFresh, matcher, momentText } from "./dom.js";
import { showScatter } from "./scatter.js";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function showTab() {
  const tabs = all("[data-tab]");
  const chosen = tabs.find((tab) => `#${tab.dataset.tab}` === location.hash) ?? tabs[0];
  for (const tab of tabs) tab.hidden = tab !== chosen;
  for (const link of all(".tabs a")) link.ariaCurrent = link.hash === `#${chosen.dataset.tab}` ? "page" : null;
  document.dispatchEvent(new Event("tab"));
}

function localiseTimes(root) {
  for (const time of all("time[data-at]", root)) time.textContent = momentText(Number(time.dataset.at));
}

function filterRows(root) {
  const query = root.querySelector("input[type=search]").value;
  const matches = matcher(query);
  const rows = all("[data-row]", root);
  for (const row of rows) row.hidden = !matches(row.textContent);
  for (const part of all("[data-rows]", root)) {
    part.hidden = Boolean(query) && !part.querySelector("[data-row]:not([hidden])");
  }
  root.querySelector("[data-nothing]").hidden = !query || rows.some((row) => !row.hidden);
}

/** New content would take away what the reader is copying or typing. */
function inUse(box) {
  const selection = getSelection();
  return (
    (!selection.isCollapsed && box.contains(selection.anchorNode)) || box.querySelector("input:is(:focus, :active)")
  );
}

/** Finds the element that takes this one's place in new content. */
function twinOf(element, box) {
  const controls = () => all("input, button, summary", box);
  const mark = (control) => `${control.tagName} ${control.type} ${control.ariaLabel ?? control.textContent}`;
  const like = () => controls().filter((control) => mark(control) === mark(element));
  const place = like().indexOf(element);
  return () => {
    const twin = like()[place];
    return twin && !twin.disabled ? twin : place >= 0 && controls().find((control) => control.name === "step");
  };
}

function keepLive(box) {
  const choices = box.closest("[data-choices]");
  let shown, asked;

  async function refresh() {
    const wanted = choices ? withChoices(box.dataset.live) : box.dataset.live;
    const html = await get(wanted);
    if (choices && wanted !== withChoices(box.dataset.live)) return; // the next beat is already due
    if (wanted === asked && (html === shown || inUse(box))) return;
    const following = box.matches(".follow") && box.scrollHeight - box.scrollTop - box.clientHeight < 40;
    const open = all("details", box).map((details) => details.open);
    const focused = twinOf(document.activeElement, box);
    box.innerHTML = shown = html; // the server has escaped whatever came from a run
    if (wanted === asked) all("details", box).forEach((details, index) => (details.open = open[index]));
    asked = wanted;
    (focused() || null)?.focus({ preventScroll: true });
    if (following) box.scrollTop = box.scrollHeight;
    if (choices) noteShownStep(box);
    localiseTimes(box);
    if (box.closest("[data-filtered]")) filterRows(box.closest("[data-filtered]"));
  }

  const now = keepFresh(box, refresh, (error) => {
    if (error.passing && shown) return;
    shown = null;
    box.replaceChildren(el("p", { className: "problem" }, error.message));
  });
  if (choices) {
    keepChoices(choices, () => {
      asked = null;
      now();
    });
  }
}

showTab();
addEventListener("hashchange", showTab);
localiseTimes(document);
all("[data-curves]").forEach(showCurves);
all("[data-hardware]").forEach(showHardware);
all("[data-scatter]").forEach(showScatter);
all("[data-bands]").forEach(showBands);
all("[data-live]").forEach(keepLive);
for (const root of all("[data-filtered]")) root.addEventListener("input", () => filterRows(root));
