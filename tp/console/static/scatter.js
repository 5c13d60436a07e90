// A sweep's objective against each swept key.

import { get, keepFresh, numberText, runAddress, say } from "./dom.js";
import { asText, Chart, onRestyle, seriesColour } from "./plot.js";

export function showScatter(root) {
  const charts = new Map();

  function chartOf(key, objective) {
    if (!charts.has(key)) {
      const chart = new Chart(`${objective} by ${key}`);
      chart.onReady = (plot) => plot.on("plotly_click", ({ points }) => location.assign(points[0].customdata));
      root.querySelector(".charts").append(chart.element);
      charts.set(key, chart);
    }
    return charts.get(key);
  }

  async function refresh() {
    const { objective, runs, keys } = JSON.parse(await get(root.dataset.scatter));
    say(root, runs.length ? "" : `No run has logged ${objective} yet. The charts appear with the first value.`);
    root.querySelector(".hint").hidden = !runs.length;
    if (!runs.length) return;
    keys.forEach(({ key }) => chartOf(key, objective)); // all first, since each one narrows the others
    for (const { key, scale, values, order } of keys) {
      const x = scale === "category" ? values.map(asText) : values;
      const distinct = [...new Set(x)];
      const ticks = scale !== "category" &&
        distinct.length <= 8 && { tickvals: distinct, ticktext: distinct.map(numberText) };
      const points = {
        x,
        y: runs.map((run) => run.value),
        mode: "markers",
        marker: {
          size: runs.map((run) => (run.place === 1 ? 13 : 9)),
          color: runs.map((run) => seriesColour(run.place === 1 ? 1 : 0)),
          symbol: runs.map((run) => (run.final ? "circle" : "circle-open")),
          line: { width: runs.map((run) => (run.final ? 0 : 1.5)) },
          opacity: 0.85,
        },
        customdata: runs.map((run) => runAddress(run.id)),
        text: runs.map(
          (run, at) => `${run.place ? `#${run.place} ` : ""}${asText(run.id)}<br>${x[at]} → ${numberText(run.value)}`,
        ),
        hovertemplate: "%{text}<extra></extra>",
      };
      const categories = order && { categoryorder: "array", categoryarray: order.map(asText) };
      const xaxis = { type: scale, ...categories, showgrid: true, automargin: true, ...ticks };
      await chartOf(key).draw([points], { hovermode: "closest", uirevision: key, xaxis });
    }
  }
  onRestyle(
    root,
    keepFresh(root, refresh, (error) => (error.passing && charts.size) || say(root, error.message)),
  );
}
