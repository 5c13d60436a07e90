// Plotly, in the page's colours.

import { el } from "./dom.js";

let loading;

/** Run on first use, so that the page and its requests do not wait for five megabytes of script. */
export function plotly() {
  return (loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error("The charts did not load. Check the ssh tunnel; this page keeps trying."));
    };
    const { href } = document.getElementById("plotly");
    document.head.append(el("script", { src: href, onload: () => resolve(window.Plotly), onerror }));
  }));
}

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
export const seriesColour = (index) => colour(`series-${index % 8}`);

/** Plotly reads tags such as <a> and <b> in any text. */
export const asText = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Calls `redraw` when the colours or the element's width have changed. */
export function onRestyle(element, redraw) {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  let width = element.clientWidth;
  new ResizeObserver(() => {
    if (element.clientWidth && element.clientWidth !== width) redraw();
    width = element.clientWidth;
  }).observe(element);
}

export class Chart {
  constructor(title) {
    this.value = el("span", { className: "latest" });
    this.plot = el("div", { className: "plot" });
    this.note = el("p", { className: "note" });
    const caption = el("figcaption", {}, el("span", { title }, title), this.value);
    this.element = el("figure", { className: "card chart" }, caption, this.plot, this.note);
    this.element.dataset.chart = title;
  }

  async draw(traces, { xaxis, yaxis, ...rest }) {
    const Plotly = await plotly();
    const axis = { gridcolor: colour("grid"), linecolor: colour("line"), zeroline: false, exponentformat: "e" };
    const layout = {
      width: this.plot.clientWidth,
      height: this.plot.clientHeight,
      margin: { l: 52, r: 14, t: 6, b: 26 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: colour("font"), size: 11, color: colour("muted") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text"), size: 12 } },
      showlegend: false,
      xaxis: { ...axis, showline: true, showgrid: false, spikecolor: colour("muted"), spikethickness: -2, ...xaxis },
      yaxis: { ...axis, nticks: 6, fixedrange: true, ...yaxis },
      ...rest,
    };
    // Where nothing has changed, as after most refreshes, a hover label stays where it is.
    const drawn = JSON.stringify([traces, layout]);
    if (drawn === this.drawn) return;
    const first = !this.drawn;
    this.drawn = drawn;
    await Plotly.react(this.plot, traces, layout, { displayModeBar: false, showTips: false, doubleClick: "autosize" });
    if (first) this.onReady?.(this.plot);
  }
}
