// The matrix's columns: which there are, which are worth showing, and how their cells look.

import { el, momentText, numberText, runAddress } from "./dom.js";

const FACTS = { step: 110, created: 124, experiment: 120, method: 96, profile: 84, project: 110, sweep: 220 };
const PLACES = ["step", "objective", "headline", "swept", "config", "eval", "val", "train", "other", "run", "perf"];
const HEADLINES = ["train/reward", "train/loss"];
const NOT_FINITE = "NaN";
const natural = new Intl.Collator("en", { numeric: true }).compare;

/** The grid takes a class with `getGui` as a component, and a function would be React's. */
function component(build) {
  return class {
    init(params) {
      this.element = build(params);
    }
    getGui() {
      return this.element;
    }
    refresh() {
      return false;
    }
  };
}

// Not the grid's own selection, which Dash resets to its own idea of it whenever the rows change.
const Name = component(({ value, ticked }) => {
  const box = el("input", { type: "checkbox", value, checked: ticked(value), ariaLabel: `Tick ${value}` });
  return el("span", { className: "name" }, box, el("a", { href: runAddress(value) }, value));
});
const State = component(({ value, data }) =>
  el("span", { className: `state ${value}${data.alerts?.length ? " alerted" : ""}` }, value),
);
const Sweep = component(({ value }) =>
  value ? el("a", { href: `/sweeps/${encodeURIComponent(value)}` }, value) : el("span"),
);
const Heading = component(({ displayName }) => {
  const [prefix, name] = split(displayName);
  return el("span", { className: "heading" }, el("small", {}, prefix), name);
});

function split(name) {
  const at = Math.max(name.lastIndexOf("/"), name.includes("/") ? -1 : name.lastIndexOf("."));
  return [name.slice(0, at + 1), name.slice(at + 1)];
}

/** Numbers before text, and empty cells last in either direction. */
function comparator(a, b, _nodeA, _nodeB, descending) {
  [a, b] = [a, b].map((value) => (value === NOT_FINITE ? null : value));
  if (a == null || b == null) return ((a == null) - (b == null)) * (descending ? -1 : 1);
  if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
  return typeof a === "number" ? a - b : natural(a, b);
}

/** Unrounded, or two settings that differ could look alike. */
function settingText(value) {
  return typeof value === "number" && value !== 0 && Math.abs(value) < 1e-3
    ? value.toExponential()
    : String(value ?? "");
}

/** A key that only one method has does not vary for that alone; one that some runs of a method lack does. */
function varies(column, rows) {
  const present = new Map();
  let first;
  for (const row of rows) {
    const value = column.value(row) ?? null;
    if (value !== null && (first ??= value) !== value) return true;
    if (present.get(row.method) === (value === null)) return true;
    present.set(row.method, value !== null);
  }
  return false;
}

export class Column {
  /** `id` is `kind:name`, where the kind is `run`, `metric` or `config`. */
  constructor(id, number) {
    this.id = id;
    this.kind = id.slice(0, id.indexOf(":"));
    this.name = id.slice(id.indexOf(":") + 1);
    this.value = this.kind === "run" ? (row) => row[this.name] : (row) => row.cells[number];
  }

  /** Judges it among the runs that pass the filters, so that narrowing to a sweep leaves only the swept keys. */
  survey(rows) {
    this.rows = rows;
    this.extent = null;
    this.sample = this.value(rows.find((row) => this.value(row) != null) ?? { cells: [] });
    const always = this.kind === "metric" || this.id === "run:step" || this.id === "run:created";
    this.usual = this.sample != null && (always || varies(this, rows));
  }

  /** Shades a metric by where it lies between the lowest and the highest of these runs. */
  shade(value) {
    if (!this.extent) {
      const values = this.rows.map(this.value).filter(Number.isFinite);
      this.extent = [
        values.reduce((a, b) => Math.min(a, b), Infinity),
        values.reduce((a, b) => Math.max(a, b), -Infinity),
      ];
    }
    const [low, high] = this.extent;
    const share = Number.isFinite(value) && high > low ? (value - low) / (high - low) : 0;
    return { backgroundColor: `rgb(var(--heat) / ${(0.22 * share).toFixed(3)})` };
  }

  get definition() {
    return (this.made ??= this.define());
  }

  define() {
    const [prefix, leaf] = split(this.name);
    const fit = (text, most) =>
      Math.min(most, Math.max(84, 7 * leaf.length + 38, 5.6 * prefix.length + 24, 7.2 * text + 22));
    const common = {
      colId: this.id,
      headerName: this.name,
      headerTooltip: this.name,
      headerClass: this.kind,
      headerComponentParams: { innerHeaderComponent: Heading },
      valueGetter: ({ data }) => this.value(data),
      cellDataType: false,
      comparator,
    };
    if (this.kind === "metric") {
      return {
        ...common,
        width: fit(0, 190),
        sortingOrder: ["desc", "asc", null],
        cellClass: "number",
        cellClassRules: { lost: ({ value }) => value === NOT_FINITE },
        cellStyle: ({ value }) => this.shade(value),
        valueFormatter: ({ value }) => (value === NOT_FINITE ? value : numberText(value)),
      };
    }
    const text = ({ value }) => settingText(value);
    if (this.kind === "config") {
      const width = fit(settingText(this.sample).length, 260);
      return { ...common, width, cellClass: "setting", valueFormatter: text, tooltipValueGetter: text };
    }
    return { ...common, width: FACTS[this.name], ...SPECIAL[this.name] };
  }
}

const stepText = (step) => (step < 1e4 ? step : `${Number((step / 1e3).toPrecision(3))}k`);

const SPECIAL = {
  created: { valueFormatter: ({ value }) => momentText(value) },
  sweep: { cellRenderer: Sweep },
  step: {
    cellClass: "number step",
    valueFormatter: ({ value, data }) =>
      data.total ? `${stepText(value ?? 0)} / ${stepText(data.total)}` : (value ?? ""),
    cellStyle: ({ value, data }) => ({ "--done": `${data.total ? Math.min(100, (100 * value) / data.total) : 0}%` }),
  },
};

export const facts = () => Object.keys(FACTS).map((name) => new Column(`run:${name}`));

/** The settings that vary stand beside the results that they explain, and the other metrics follow. */
export function surveyed(columns, rows) {
  for (const column of columns) column.survey(rows);
  const objectives = new Set(rows.map((row) => row.objective));
  const swept = new Set(rows.flatMap((row) => row.swept ?? []));
  function place({ kind, name }) {
    if (kind === "run") return name === "step" ? name : kind;
    if (kind === "config") return swept.has(name) ? "swept" : kind;
    if (objectives.has(name)) return "objective";
    if (HEADLINES.includes(name)) return "headline";
    return /^(eval|val|train|perf)\//.exec(name)?.[1] ?? "other";
  }
  const rank = (column) => PLACES.indexOf(place(column));
  return columns.toSorted((a, b) => rank(a) - rank(b) || (a.kind === "run" ? 0 : natural(a.name, b.name)));
}

/** Name and status, which stay while the rest scrolls. */
export function fixed(rows, ticked) {
  const longest = rows.reduce((most, row) => Math.max(most, row.id.length), 12);
  const common = { pinned: "left", lockPinned: true, cellDataType: false, comparator };
  const width = Math.min(460, 8 * longest + 48);
  return [
    { field: "id", headerName: "run", width, cellRenderer: Name, cellRendererParams: { ticked }, tooltipField: "id" },
    {
      field: "status",
      headerName: "status",
      width: 136,
      cellRenderer: State,
      equals: () => false, // its warnings may have changed
      tooltipValueGetter: ({ data }) => [data.reason, ...(data.alerts ?? [])].filter(Boolean).join("\n"),
    },
  ].map((own) => ({ ...common, ...own, colId: own.field }));
}

/** A spreadsheet would run text that starts like a formula. */
export function inert(value) {
  return typeof value === "string" && /^[\s\p{C}]*[=+\-@＝＋－＠]|^[\t\r\n]/u.test(value) ? `'${value}` : (value ?? "");
}
