// Turns the reports of the last minute into the figures that are plotted. A figure that is unknown is not finite.

export const WINDOW_MS = 60000;
const MAX_INTERVAL_MS = 5000; // A browser polls far less often while a tab is hidden.

let samples = [];
let previous = null;

/** Adds the report's sample, and returns all of the window. */
export function addSample(report) {
  const isUp = report.state === "up";
  const isContinuous = isUp && previous?.state === "up" && report.time - previous.time < MAX_INTERVAL_MS;
  const sample = {
    time: report.time,
    startTime: previous?.time ?? report.time,
    isAway: report.state === "away",
    isContinuous,
    ...(isUp ? gauges(report.status) : {}),
    ...(isContinuous ? rates(previous, report) : {}),
  };
  previous = report;
  samples = [...samples, sample].filter((each) => report.time - each.time <= WINDOW_MS);
  return samples;
}

function gauges({ running, waiting, blocks }) {
  return {
    running,
    waiting,
    usedPercent: (100 * blocks.used) / blocks.total,
    cachedPercent: (100 * blocks.cached) / blocks.total,
  };
}

function rates(before, after) {
  function increase(name) {
    const difference = after.metrics[name] - before.metrics[name];
    return difference >= 0 ? difference : NaN; // A counter falls when the gateway restarts.
  }
  const meanMs = (name) => (1000 * increase(`${name}_seconds_sum`)) / increase(`${name}_seconds_count`);
  const elapsedSeconds = (after.time - before.time) / 1000;
  return {
    throughput: increase("generation_tokens_total") / elapsedSeconds,
    firstTokenMs: meanMs("time_to_first_token"),
    interTokenMs: meanMs("inter_token_latency"),
  };
}
