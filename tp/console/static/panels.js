// The matrix's filter menus and its Columns panel. They change the view, and call `changed`.

import { el, matcher } from "./dom.js";

export const FILTERS = ["status", "project", "experiment", "sweep"];

/** Leaves the elements alone where they would be the same, so that a refresh does not swallow a click. */
function fill(box, entries, build) {
  const content = JSON.stringify(entries);
  if (box.content === content) return;
  const focused = [...box.querySelectorAll("input, button")].indexOf(document.activeElement);
  box.content = content;
  box.replaceChildren(...entries.map(build));
  box.querySelectorAll("input, button")[focused]?.focus({ preventScroll: true });
}

/** Each value is counted among the runs that pass the other filters. */
export function showFilter(name, rows, others, view, changed) {
  const menu = document.getElementById(`${name}-filter`);
  const chosen = view[name];
  const counts = new Map(
    [...chosen, ...rows.map((row) => row[name])]
      .filter(Boolean)
      .sort()
      .map((value) => [value, 0]),
  );
  for (const row of others) if (row[name]) counts.set(row[name], counts.get(row[name]) + 1);
  menu.querySelector("b").textContent = chosen.length > 1 ? chosen.length : (chosen[0] ?? "");
  const entries = [...counts].map(([value, count]) => [value, count, chosen.includes(value)]);
  fill(menu.querySelector("div"), entries, ([value, count, checked]) => {
    function onchange({ target }) {
      view[name] = target.checked ? [...view[name], value] : view[name].filter((other) => other !== value);
      changed();
    }
    const box = el("input", { type: "checkbox", checked, onchange, ariaLabel: value });
    return el("label", {}, box, el("span", {}, value), el("small", {}, count));
  });
}

function section(column) {
  if (column.kind !== "config") return column.kind === "run" ? "Run" : "Metrics";
  if (column.sample == null) return "Settings of other runs";
  return column.usual ? "Settings that vary" : "Constant settings";
}

const SECTIONS = ["Run", "Metrics", "Settings that vary", "Constant settings", "Settings of other runs"];

export const isShown = (column, view) => view.shown[column.id] ?? (column.usual || view.pinned.includes(column.id));

export function showPanel(columns, view, changed) {
  const panel = document.getElementById("panel");
  if (panel.hidden) return;
  const search = panel.querySelector("input");
  const matches = matcher(search.value);
  const found = columns.filter((column) => matches(column.name));

  function show(ids, shown) {
    for (const id of ids) shown == null ? delete view.shown[id] : (view.shown[id] = shown);
    if (!shown) view.pinned = view.pinned.filter((id) => !ids.includes(id));
    changed();
  }

  function pin(id, pinned) {
    view.pinned = pinned ? [...view.pinned, id] : view.pinned.filter((other) => other !== id);
    show([id], true);
  }

  const entries = SECTIONS.flatMap((title) => {
    const own = found.filter((column) => section(column) === title);
    const rows = own.map((column) => ({
      id: column.id,
      name: column.name,
      value: title === "Constant settings" ? String(column.sample) : "",
      checked: isShown(column, view),
      pinned: view.pinned.includes(column.id),
    }));
    return rows.length ? [{ title, count: rows.length }, ...rows] : [];
  });
  fill(panel.querySelector(".list"), entries, ({ title, count, id, name, value, checked, pinned }) => {
    if (title) return el("h2", {}, title, " ", el("small", {}, count));
    const box = el("input", { type: "checkbox", checked, ariaLabel: name, onchange: () => show([id], box.checked) });
    const label = el(
      "label",
      { title: value ? `${name} = ${value}` : name },
      box,
      el("span", {}, name),
      el("small", {}, value),
    );
    const button = { ariaPressed: pinned, ariaLabel: `Pin ${name}`, onclick: () => pin(id, !pinned) };
    return el("div", { className: "choice" }, label, el("button", button, pinned ? "Pinned" : "Pin"));
  });
  search.oninput = () => showPanel(columns, view, changed);
  for (const button of panel.querySelectorAll("[data-show]")) {
    button.onclick = () =>
      show(
        found.map((column) => column.id),
        JSON.parse(button.dataset.show || "null"),
      );
  }
}

document.addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = event.composedPath().includes(menu);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") for (const menu of document.querySelectorAll(".menu")) menu.open = false;
  if (event.key === "/" && !event.target.matches("input[type=search]")) {
    event.preventDefault();
    document.getElementById("search").focus();
  }
});
