// Says how the server is: one word in the header, and the causes beside the chat and above the figures.

import { byId, setText } from "../dom.js";

let lastUpTime = null;

export function showHealth(report) {
  const isUp = report.state === "up";
  if (isUp) lastUpTime = report.time;
  const { word, tone, causes } = describe(report);

  setText(byId("state"), word);
  byId("state").dataset.tone = tone;
  byId("figures").classList.toggle("stale", !isUp);

  const besideChat = report.state === "unauthorized" ? [] : causes; // The key's form says it there.
  showNotice(byId("server-notice"), besideChat, tone);
  const age = !isUp && lastUpTime ? [`These figures are from ${new Date(lastUpTime).toLocaleTimeString()}.`] : [];
  showNotice(byId("server-summary"), [...causes, ...age], tone);
}

function describe(report) {
  if (report.state === "away") return { word: "Away", tone: "bad", causes: [`The server is away: ${report.cause}.`] };
  if (report.state === "unauthorized") {
    return { word: "Key needed", tone: "warning", causes: ["The server shows its state once it has a key."] };
  }
  if (report.isDraining) return { word: "Stopping", tone: "warning", causes: ["The server is shutting down."] };

  const { models, problems } = report.status;
  const down = models.filter((model) => !model.serving);
  const causes = [
    ...down.map((model) => `${model.name ?? "The model"} is not serving: ${model.cause}.`),
    ...problems.map((problem) => `The config file has a problem: ${problem}`),
  ];
  if (down.length === models.length) return { word: "Not serving", tone: "bad", causes };
  if (down.length) return { word: "Partly serving", tone: "warning", causes };
  return { word: "Serving", tone: causes.length ? "warning" : "good", causes };
}

function showNotice(node, lines, tone) {
  setText(node, lines.join("\n"));
  node.dataset.tone = tone;
  node.hidden = lines.length === 0;
}
