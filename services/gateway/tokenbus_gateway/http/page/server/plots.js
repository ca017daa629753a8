// Draws the plots. Within a plot's SVG, both axes run from 0 to 100.

import { byId, element, svgElement, updateChildren } from "../dom.js";
import { addSample, WINDOW_MS } from "./samples.js";

// A latency is sparse: it has a value only in a second in which tokens came.
const PLOTS = [
  { title: "Throughput", unit: "tokens/s", series: [{ field: "throughput" }] },
  { title: "Time to first token", unit: "ms", series: [{ field: "firstTokenMs" }], isSparse: true },
  { title: "Time between tokens", unit: "ms", series: [{ field: "interTokenMs" }], isSparse: true },
  {
    title: "Queue",
    unit: "requests",
    series: [
      { field: "running", label: " running" },
      { field: "waiting", label: " waiting" },
    ],
  },
  {
    title: "KV cache",
    unit: "%",
    fixedMax: 100,
    series: [
      { field: "usedPercent", label: "% used" },
      { field: "cachedPercent", label: "% cached" },
    ],
  },
];

const tickFormat = new Intl.NumberFormat("en", { notation: "compact" });
const formatValue = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export function showPlots(report) {
  const samples = addSample(report);
  updateChildren(byId("plots"), PLOTS.map((plot) => figure(plot, samples)));
}

function figure(plot, samples) {
  const values = plot.series.flatMap(({ field }) => samples.map((sample) => sample[field]));
  const max = plot.fixedMax ?? roundedMax(values.filter(Number.isFinite));
  const ticks = [max, max / 2, 0].map((tick) => element("span", {}, tickFormat.format(tick)));
  const times = [`−${WINDOW_MS / 1000} s`, "now"].map((time) => element("span", {}, time));
  return element(
    "figure",
    {},
    element("figcaption", {}, plot.title, " ", element("small", {}, plot.unit)),
    element("p", { class: "readings" }, ...plot.series.map((series, index) => reading(plot, series, index, samples))),
    element("div", { class: "y-axis", "aria-hidden": true }, ...ticks),
    drawing(plot, samples, max),
    element("div", { class: "x-axis", "aria-hidden": true }, ...times),
  );
}

/** A round number whose half is whole, and that no value exceeds. */
function roundedMax(values) {
  const max = Math.max(2, ...values);
  const powerOfTen = 10 ** Math.floor(Math.log10(max));
  return [1, 2, 4, 6, 8, 10].map((factor) => factor * powerOfTen).find((candidate) => candidate >= max);
}

function reading(plot, { field, label }, index, samples) {
  const isMeasured = (sample) => (plot.isSparse ? Number.isFinite(sample[field]) : !sample.isAway);
  const value = samples.findLast(isMeasured)?.[field];
  const number = element("b", {}, Number.isFinite(value) ? formatValue(value) : "–");
  return label ? element("span", { class: `legend series-${index}` }, number, label) : number;
}

function drawing(plot, samples, max) {
  const now = samples.at(-1).time;
  const x = (time) => Math.max(0, 100 - (100 * (now - time)) / WINDOW_MS);
  const y = (value) => 100 - (100 * value) / max;

  const outages = samples.filter((sample) => sample.isAway);
  const bands = outages.map((sample) => `M${x(sample.startTime)} 0H${x(sample.time)}V100H${x(sample.startTime)}z`);
  const lines = plot.series.map(({ field }, index) => {
    const points = (run) => run.map((sample) => `${x(sample.time)} ${y(sample[field])}`).join("L");
    const runs = unbrokenRuns(samples, field);
    const areas = runs.map((run) => `M${points(run)}V100H${x(run[0].time)}z`);
    const dots = runs.filter((run) => run.length === 1);
    return svgElement(
      "g",
      { class: `series-${index}` },
      svgElement("path", { class: "area", d: areas.join("") }),
      svgElement("path", { class: "line", d: runs.map((run) => `M${points(run)}`).join("") }),
      svgElement("path", { class: "dots", d: dots.map((run) => `M${points(run)}h0`).join("") }),
    );
  });
  return svgElement(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
    svgElement("path", { class: "outage", d: bands.join("") }),
    svgElement("path", { class: "grid", d: "M0 0H100M0 50H100" }),
    svgElement("path", { class: "axes", d: "M0 0V100H100" }),
    ...lines.reverse(), // The first series lies on top.
  );
}

/** The stretches of samples that a line may join. */
function unbrokenRuns(samples, field) {
  const runs = [];
  for (const [index, sample] of samples.entries()) {
    if (!Number.isFinite(sample[field])) continue;
    const continuesRun = sample.isContinuous && Number.isFinite(samples[index - 1]?.[field]);
    if (continuesRun) runs.at(-1).push(sample);
    else runs.push([sample]);
  }
  return runs;
}
