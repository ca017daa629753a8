// Asks the gateway for its state once a second.
//
// Each poll gives a report: { state, time }, with `status`, `metrics` and `isDraining` if the state is "up", and with
// `cause` if it is "away". The third state is "unauthorized".

import { ApiError, get } from "../api.js";

const POLL_INTERVAL_MS = 1000;

let endPause = () => {};

export const pollNow = () => endPause();

export async function pollForever(onReport) {
  while (true) {
    const report = await poll().catch(failedReport);
    try {
      onReport({ ...report, time: Date.now() });
    } catch (error) {
      reportError(error); // The next poll must still take place, or old figures would pass for new ones.
    }
    await new Promise((resolve) => {
      endPause = resolve;
      setTimeout(resolve, POLL_INTERVAL_MS);
    });
  }
}

async function poll() {
  const status = await (await get("status")).json();
  if (!Array.isArray(status.models)) throw new SyntaxError("not a status");
  const [metrics, isDraining] = await Promise.all([fetchMetrics(), fetchIsDraining()]);
  return { state: "up", status, metrics, isDraining };
}

/** The series that have no labels, by their names without the prefix. */
async function fetchMetrics() {
  const text = await (await get("metrics")).text();
  const lines = [...text.matchAll(/^tokenbus_(\w+) (\S+)$/gm)];
  return Object.fromEntries(lines.map(([, name, value]) => [name, Number(value)]));
}

async function fetchIsDraining() {
  try {
    await (await get("health")).text();
    return false;
  } catch (error) {
    if (error instanceof ApiError && error.code) return error.code === "draining";
    throw error;
  }
}

function failedReport(error) {
  if (error.status === 401) return { state: "unauthorized" };
  if (error instanceof ApiError) return { state: "away", cause: error.message };
  if (error instanceof SyntaxError) return { state: "away", cause: "something other than tokenbus answered" };
  return { state: "away", cause: "it does not answer" };
}
