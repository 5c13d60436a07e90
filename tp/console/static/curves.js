// Curves of metrics, for one run or several, and of the hardware. Only charts in sight are fetched and drawn.

import { el, get, keepFresh, matcher, numberText, remembered, say } from "./dom.js";
import { asText, Chart, colour, onRestyle, plotly, seriesColour } from "./plot.js";

const FEW = 25; // a curve this short, such as a validation's, shows its points

/** An exponential moving average, corrected for its start. A point that stands for several steps counts as that many. */
function smoothed({ y, width }, weight) {
  const kept = weight ** width;
  let sum = 0;
  let mass = 0;
  return y.map((value) => {
    sum = sum * kept + value * (1 - kept);
    mass = mass * kept + (1 - kept);
    return Number((sum / mass).toPrecision(12)); // or rounding would make a constant look like noise
  });
}

/** The line, and faintly behind it what smoothing or thinning has taken away. */
function traces(name, curve, index, weight) {
  const { x, y, low, high } = curve;
  const color = seriesColour(index);
  const behind = { mode: "lines", hoverinfo: "skip" };
  const band = low && { x: [...x, ...x.toReversed()], y: [...high, ...low.toReversed()], fill: "toself" };
  const shown = weight ? smoothed(curve, weight) : y;
  return [
    band && { ...behind, ...band, fillcolor: `${color}30`, line: { width: 0.5, color: `${color}30` } },
    !band && weight && { ...behind, x, y, line: { width: 1, color: `${color}48` } },
    {
      x,
      y: shown,
      name: asText(name),
      mode: x.length <= FEW ? "lines+markers" : "lines",
      line: { color, width: 1.75 },
      marker: { size: 5 },
      text: shown.map((value, at) => numberText(value) + (weight ? ` (raw ${numberText(y[at])})` : "")),
      hovertemplate: "%{text}<extra></extra>",
    },
  ].filter(Boolean);
}

/** Crosses along the top, on an axis of their own, at the steps where the value was not finite. */
function lostTrace(name, { lost }, color) {
  return {
    x: lost,
    y: lost.map(() => 0.96),
    yaxis: "y2",
    name: asText(name),
    mode: "markers",
    marker: { symbol: "x", size: 7, color },
    hovertemplate: "not finite<extra></extra>",
  };
}

/** What the line alone would hide. */
function notes(curves, log) {
  const found = [];
  for (const [run, { lost, lostSince }] of curves.filter(([, curve]) => curve.lost.length)) {
    const when = lostSince == null ? `first at step ${lost[0]}` : `since step ${lostSince}`;
    found.push(`${curves.length > 1 ? `${run}: not` : "Not"} finite ${when}.`);
  }
  const values = curves.flatMap(([, curve]) => curve.y);
  const logarithmic = log && (!values.length || values.some((value) => value > 0));
  if (log && !logarithmic) found.push("The scale is linear, since no value is above 0.");
  else if (log && values.some((value) => value <= 0)) found.push("The log scale hides the values of 0 and below.");
  return [found.join(" "), logarithmic];
}

function stepAxis(curves, range) {
  const ends = curves.flatMap(({ x, lost }) => [x[0], x.at(-1), lost[0], lost.at(-1)]).filter((end) => end != null);
  const [first, last] = range ?? [Math.min(...ends), Math.max(...ends)];
  const axis = { exponentformat: "SI", hoverformat: ",d", nticks: 7, ...(last - first < 6 && { dtick: 1 }) };
  return range ? { ...axis, range } : { ...axis, autorange: true };
}

export function showCurves(root) {
  const runs = JSON.parse(root.dataset.curves);
  const [view, save] = remembered("curves", { metric: "", smoothing: 0, log: false });
  const control = (name) => root.querySelector(`[name=${name}]`);
  const charts = new Map();
  let range, problems;

  const sight = new IntersectionObserver((entries) => {
    for (const entry of entries) charts.get(entry.target.dataset.chart).inSight = entry.isIntersecting;
    if (entries.some((entry) => entry.isIntersecting)) now();
  });

  function add(metric) {
    const chart = new Chart(metric);
    chart.onReady = (plot) =>
      plot.on("plotly_relayout", (change) => {
        if ("xaxis.range[0]" in change) zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
        else if (change["xaxis.autorange"]) zoom(null);
      });
    charts.set(metric, chart);
    sight.observe(chart.element);
  }

  /** The objective, the reward and the loss lead, and the rest stand under their prefix. */
  function arrange(metrics) {
    const leading = [...new Set([root.dataset.objective, "val/loss", "train/reward", "train/loss"])];
    const groups = new Map([["", leading.filter((metric) => metrics.includes(metric))]]);
    for (const metric of metrics.filter((metric) => !leading.includes(metric))) {
      const prefix = metric.includes("/") ? metric.split("/")[0] : "other";
      groups.set(prefix, [...(groups.get(prefix) ?? []), metric]);
    }
    const sections = [...groups].map(([title, names]) => {
      const grid = el("div", { className: "charts" }, ...names.map((name) => charts.get(name).element));
      return title ? el("section", {}, el("h2", {}, title), grid) : el("section", { className: "leading" }, grid);
    });
    root.querySelector(".groups").replaceChildren(...sections);
  }

  function filter() {
    const matches = matcher(view.metric);
    for (const [metric, chart] of charts) chart.element.hidden = !matches(metric);
    const none = charts.size
      ? "No metric matches. Change the filter."
      : "No metrics yet. They appear here after the first step; until then, the log shows what a job is doing.";
    if (problems) say(root, problems.join(" ") || ([...charts.keys()].some(matches) ? "" : none));
  }

  async function draw() {
    for (const chart of charts.values()) {
      if (!chart.inSight || !chart.curves) continue;
      const curves = Object.entries(chart.curves);
      const lines = curves.flatMap(([run, curve]) => traces(run, curve, runs.indexOf(run), view.smoothing));
      const only = runs.length === 1 && !range && curves[0]?.[1];
      const lost = curves.filter(([, curve]) => curve.lost.length);
      for (const [run, curve] of lost) {
        lines.push(lostTrace(run, curve, runs.length > 1 ? seriesColour(runs.indexOf(run)) : colour("bad")));
      }
      const [note, logarithmic] = notes(curves, view.log);
      chart.note.textContent = note;
      chart.element.classList.toggle("lost", lost.length > 0);
      chart.value.textContent = !only ? "" : only.lostSince == null ? numberText(only.last) : "NaN";
      await chart.draw(lines, {
        hovermode: "x unified",
        xaxis: stepAxis(Object.values(chart.curves), range),
        yaxis: { type: logarithmic ? "log" : "linear" },
        ...(lost.length && { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } }),
      });
      await new Promise((resolve) => setTimeout(resolve)); // lets the browser show it before the next
    }
  }

  async function refresh() {
    const wanted = [...charts].filter(([, chart]) => chart.inSight).map(([metric]) => ["metric", metric]);
    const span = range
      ? [
          ["from", range[0]],
          ["to", range[1]],
        ]
      : [];
    const answer = get(`/api/curves?${new URLSearchParams([...runs.map((run) => ["run", run]), ...wanted, ...span])}`);
    const news = JSON.parse((await Promise.all([answer, plotly()]))[0]);
    const added = news.metrics.filter((metric) => !charts.has(metric));
    added.forEach(add);
    if (added.length) arrange(news.metrics);
    for (const [metric, curves] of Object.entries(news.curves)) charts.get(metric).curves = curves;
    problems = news.problems;
    filter();
    await draw();
  }

  const now = keepFresh(root, refresh, (error) => (error.passing && charts.size) || say(root, error.message));

  function zoom(to) {
    range = to;
    control("unzoom").hidden = !to;
    now();
  }

  function adopt() {
    view.metric = control("metric").value;
    view.smoothing = control("smoothing").valueAsNumber;
    view.log = control("log").checked;
    root.querySelector("output").value = view.smoothing.toFixed(2);
    save();
    filter();
    draw();
  }

  control("metric").value = view.metric;
  control("smoothing").value = view.smoothing;
  control("log").checked = view.log;
  control("unzoom").onclick = () => zoom(null);
  root.querySelector(".bar").oninput = adopt;
  onRestyle(root, draw);
  adopt();
}

export function showHardware(root) {
  const charts = new Map();
  // Plotly shows a moment as UTC.
  const local = (seconds) => seconds * 1000 - new Date(seconds * 1000).getTimezoneOffset() * 60000;

  async function refresh() {
    const readings = Object.entries(JSON.parse(await get(root.dataset.hardware)));
    say(root, readings.length ? "" : "No readings yet. Each node reports every 15 seconds once the job has started.");
    for (const [title] of readings.filter(([title]) => !charts.has(title))) {
      charts.set(title, new Chart(title));
      root.querySelector(".charts").append(charts.get(title).element);
    }
    for (const [title, sources] of readings) {
      const lines = Object.entries(sources).map(([name, curve], index) => ({
        ...traces(name, { ...curve, x: curve.x.map(local) }, index, 0).at(-1),
        hovertemplate: "%{text}",
      }));
      await charts.get(title).draw(lines, {
        hovermode: lines.length > 8 ? "closest" : "x unified",
        uirevision: title,
        xaxis: { type: "date", nticks: 5, tickformat: "%H:%M", hoverformat: "%e %b %H:%M:%S" },
        yaxis: title.endsWith("%") ? { range: [0, 104] } : { rangemode: "tozero" },
      });
    }
  }
  onRestyle(
    root,
    keepFresh(root, refresh, (error) => (error.passing && charts.size) || say(root, error.message)),
  );
}
