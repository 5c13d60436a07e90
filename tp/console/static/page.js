// Every page but the matrix: tabs, fragments that stay fresh, and filters over rows. The templates ask by attribute.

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

function keepLive(box) {
  const address = new URL(box.dataset.live, location);
  let shown, asked;

  async function refresh() {
    const wanted = address.href;
    const html = await get(wanted);
    if (html === shown || (wanted === asked && inUse(box))) return;
    const following = box.matches(".follow") && box.scrollHeight - box.scrollTop - box.clientHeight < 40;
    const open = all("details", box).map((details) => details.open);
    box.innerHTML = shown = html; // the server has escaped whatever came from a run
    asked = wanted;
    all("details", box).forEach((details, index) => (details.open = open[index]));
    if (following) box.scrollTop = box.scrollHeight;
    localiseTimes(box);
    if (box.closest("[data-filtered]")) filterRows(box.closest("[data-filtered]"));
  }

  const now = keepFresh(box, refresh, (error) => {
    if (error.passing && shown) return;
    shown = null;
    box.replaceChildren(el("p", { className: "problem" }, error.message));
  });

  function goTo(step) {
    address.searchParams.set("step", step);
    document.activeElement.blur();
    now();
  }
  box.addEventListener("change", ({ target }) => target.name === "step" && goTo(target.value));
  box.addEventListener("click", ({ target }) => "step" in target.dataset && goTo(target.dataset.step));
}

showTab();
addEventListener("hashchange", showTab);
localiseTimes(document);
all("[data-curves]").forEach(showCurves);
all("[data-hardware]").forEach(showHardware);
all("[data-scatter]").forEach(showScatter);
all("[data-live]").forEach(keepLive);
for (const root of all("[data-filtered]")) root.addEventListener("input", () => filterRows(root));
