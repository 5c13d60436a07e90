// A sweep's curves as means over the seeds, each in a band of one standard deviation.

import { get, keepFresh, numberText, say } from "./dom.js";
import { asText, Chart, onRestyle, seriesColour } from "./plot.js";

function traces({ name, x, mean, std }, index) {
  const color = seriesColour(index);
  const edge = (sign) => mean.map((value, at) => value + sign * std[at]);
  return [
    {
      x: [...x, ...x.toReversed()],
      y: [...edge(1), ...edge(-1).toReversed()],
      fill: "toself",
      fillcolor: `${color}28`,
      mode: "lines",
      line: { width: 0 },
      hoverinfo: "skip",
    },
    {
      x,
      y: mean,
      name: asText(name),
      mode: x.length < 3 ? "lines+markers" : "lines",
      line: { color, width: 1.75 },
      text: mean.map((value, at) => `${numberText(value)} ± ${numberText(std[at])}`),
      hovertemplate: "%{text}<extra></extra>",
    },
  ];
}

export function showBands(root) {
  const charts = new Map();

  async function refresh() {
    const metrics = Object.entries(JSON.parse(await get(root.dataset.bands)));
    say(root, metrics.length ? "" : "The curves appear when a run has completed.");
    for (const [metric] of metrics.filter(([metric]) => !charts.has(metric))) {
      charts.set(metric, new Chart(`${metric} over seeds`));
      root.querySelector(".charts").append(charts.get(metric).element);
    }
    for (const [metric, groups] of metrics) {
      await charts.get(metric).draw(groups.flatMap(traces), { hovermode: "x unified", uirevision: metric });
    }
  }
  onRestyle(
    root,
    keepFresh(root, refresh, (error) => (error.passing && charts.size) || say(root, error.message)),
  );
}
