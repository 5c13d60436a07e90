// The matrix: keeps the grid in step with the server's changes and with the viewer's choices.

import { Column, facts, fixed, inert, surveyed } from "./columns.js";
import { get, keepFresh, remembered } from "./dom.js";
import { FILTERS, isShown, showFilter, showPanel } from "./panels.js";
import { searcher } from "./search.js";

const FRESH = {
  search: "",
  status: [],
  project: [],
  experiment: [],
  sweep: [],
  shown: {},
  pinned: [],
  widths: {},
  sort: [],
};
const [view, save, follow] = remembered("matrix", { ...FRESH, ticked: [] });
const byId = (id) => document.getElementById(id);

const runs = new Map();
let columns = facts();
let version = 0;
let passing = new Set();
let grid, defined;

/** The grid's option, where that has changed. */
function newColumns(rows) {
  const shown = columns.filter((column) => isShown(column, view));
  const definitions = [
    ...fixed(rows, (id) => view.ticked.includes(id)),
    ...shown.map((column) => ({ ...column.definition, pinned: view.pinned.includes(column.id) ? "left" : null })),
  ].map((definition) => {
    const sortIndex = view.sort.findIndex(([id]) => id === definition.colId);
    const sort = sortIndex < 0 ? { sort: null, sortIndex: null } : { sort: view.sort[sortIndex][1], sortIndex };
    return { ...definition, ...sort, width: view.widths[definition.colId] ?? definition.width };
  });
  const outline = JSON.stringify(definitions.map(({ colId, pinned, width, sort }) => [colId, pinned, width, sort]));
  if (outline === defined) return {};
  defined = outline;
  return { columnDefs: definitions };
}

function showControls() {
  const ticked = view.ticked.length;
  byId("count").textContent =
    `${passing.size < runs.size ? `${passing.size} of ` : ""}${runs.size} run${runs.size === 1 ? "" : "s"}`;
  byId("compare").disabled = ticked < 2 || ticked > 4;
  byId("compare").textContent = ticked > 4 ? `${ticked} ticked; 4 at most` : `Compare${ticked ? ` ${ticked}` : ""}`;
  byId("untick").hidden = !ticked;
  byId("reset").hidden = Object.keys(FRESH).every((key) => JSON.stringify(view[key]) === JSON.stringify(FRESH[key]));
}

function showState(state) {
  for (const note of document.querySelectorAll("[data-when]")) note.hidden = note.dataset.when !== state;
}

function render(newRows) {
  const rows = [...runs.values()].sort((a, b) => (b.created ?? 0) - (a.created ?? 0) || (a.id < b.id ? -1 : 1));
  const found = rows.filter(searcher(view.search, columns));
  const pass = (names) =>
    found.filter((row) => names.every((name) => !view[name].length || view[name].includes(row[name])));
  passing = new Set(pass(FILTERS));
  const sound = [...(passing.size ? passing : rows)].filter((row) => row.status !== "damaged");
  columns = surveyed(columns, sound);
  // A cell's tint depends on the other runs, so it may change where its value has not.
  const tinted = grid.getAllDisplayedVirtualColumns().filter((column) => column.getColDef().cellStyle);
  grid.updateGridOptions({ ...newColumns(rows), ...(newRows && { rowData: rows }) });
  if (!newRows) grid.onFilterChanged();
  if (tinted.length) grid.refreshCells({ force: true, columns: tinted.map((column) => column.getColId()) });
  for (const name of FILTERS) showFilter(name, rows, pass(FILTERS.filter((other) => other !== name)), view, changed);
  showPanel(columns, view, changed);
  showControls();
  showState(!runs.size ? "none" : !passing.size ? "filtered" : null);
}

function changed() {
  save();
  if (version) render(false);
}

/** For a change that the grid shows already. */
function note(change) {
  Object.assign(view, change);
  save();
  showControls();
}

async function connect() {
  const api = await dash_ag_grid.getApiAsync("matrix");
  api.updateGridOptions({
    processUnpinnedColumns: () => [], // or the grid would unpin some whenever it gets narrow
    isExternalFilterPresent: () => true,
    doesExternalFilterPass: ({ data }) => passing.has(data),
  });
  api.addEventListener("sortChanged", ({ source }) => {
    const sorted = api
      .getColumnState()
      .filter((state) => state.sort)
      .sort((a, b) => a.sortIndex - b.sortIndex);
    if (source === "uiColumnSorted") note({ sort: sorted.map((state) => [state.colId, state.sort]) });
  });
  api.addEventListener("columnResized", ({ finished, column, source }) => {
    const dragged = finished && column && ["uiColumnResized", "autosizeColumns"].includes(source);
    if (dragged) note({ widths: { ...view.widths, [column.getColId()]: column.getActualWidth() } });
  });
  api.addEventListener("cellKeyDown", ({ event }) => {
    const control = { " ": "input", Enter: "a" }[event.key];
    if (control) event.target.querySelector(control)?.click();
  });
  return api;
}

async function refresh() {
  const news = JSON.parse(await get(`/api/runs?since=${version}`));
  grid ??= await connect();
  if (news.whole) {
    runs.clear();
    columns = facts();
    defined = null;
  }
  const known = new Set(columns.map((column) => column.id));
  news.columns?.forEach((id, number) => known.has(id) || columns.push(new Column(id, number)));
  for (const id of news.gone) runs.delete(id);
  for (const row of news.rows) runs.set(row.id, row);
  version = news.version;
  if (!news.whole && !news.rows.length && !news.gone.length) return;
  view.ticked = view.ticked.filter((id) => runs.has(id));
  render(true);
}

function download() {
  const moment = (seconds) => (isNaN(new Date(seconds * 1000)) ? "" : new Date(seconds * 1000).toISOString());
  grid?.exportDataAsCsv({
    fileName: "runs.csv",
    processHeaderCallback: ({ column }) => inert(column.getColDef().headerName),
    processCellCallback: ({ column, value }) =>
      column.getColId() === "run:created" && value ? moment(value) : inert(value),
  });
}

byId("search").value = view.search;
byId("search").oninput = ({ target }) => {
  view.search = target.value;
  changed();
};
byId("reset").onclick = () => {
  Object.assign(view, structuredClone(FRESH));
  byId("search").value = "";
  defined = null;
  changed();
};
byId("columns").onclick = ({ target }) => {
  target.ariaExpanded = byId("panel").hidden;
  byId("panel").hidden = !byId("panel").hidden;
  changed();
  byId("panel").querySelector("input").focus();
};
document.querySelector(".grid").onchange = ({ target }) => {
  const others = view.ticked.filter((id) => id !== target.value);
  note({ ticked: target.checked ? [...others, target.value] : others });
};
byId("untick").onclick = () => {
  note({ ticked: [] });
  grid.refreshCells({ force: true, columns: ["id"] });
};
byId("compare").onclick = () =>
  location.assign(`/compare?${new URLSearchParams(view.ticked.map((id) => ["run", id]))}`);
byId("csv").onclick = download;
follow(["shown", "pinned", "widths", "ticked"], () => {
  if (!version) return;
  render(false);
  grid.refreshCells({ force: true, columns: ["id"] });
});

keepFresh(document.body, refresh, (error) => {
  if (error.passing && version) return;
  document.querySelector("[data-when=failed]").textContent = error.message;
  showState("failed");
  version = 0;
});
