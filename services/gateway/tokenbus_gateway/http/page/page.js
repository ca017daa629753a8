// The live page. Whatever comes from the server or the model is set as text, never as markup.

const POLL_INTERVAL_MS = 1000;
const SHOW_DEPARTED_MS = 10000; // how long a member stays on the page after it has left
const NUM_PLOT_POINTS = 60;
const PLOT_AREA = { right: 298, bottom: 78, width: 296, height: 64 }; // within each plot's viewBox

const byId = (id) => document.getElementById(id);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

async function fetchApi(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const apiKey = byId("key").value;
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The pipeline

const members = new Map(); // each with the time at which /status last listed it

// An id is unique only on one model's bus.
const memberKey = (member) => `${member.host} ${member.pid} ${member.id}`;

function memberElement(member, status, now) {
  const address = createElement("small", {}, `${member.host} · pid ${member.pid}`);
  if (member.lastSeen < now) return createElement("li", { className: "departed" }, "left", address);

  let load = `${member.running} ${member.running === 1 ? "request" : "requests"}`;
  const model = status.models.find((each) => each.members.some((other) => memberKey(other) === memberKey(member)));
  if (member.role === "scheduler" && model) load += `, ${model.waiting} waiting`;
  if (member.role !== "gateway" && model && status.models.length > 1) load = `${model.name}: ${load}`;
  const element = createElement("li", { className: member.running ? "busy" : "" }, load, address);
  if (member.blocks) element.append(createElement("meter", { max: member.blocks.total, value: member.blocks.used }));
  return element;
}

function drawPipeline(status, now) {
  for (const member of status.members) members.set(memberKey(member), { ...member, lastSeen: now });
  for (const list of byId("pipeline").querySelectorAll("ul")) list.replaceChildren();
  for (const [key, member] of members) {
    byId(member.role).append(memberElement(member, status, now));
    if (now - member.lastSeen > SHOW_DEPARTED_MS) members.delete(key);
  }
}

// The plots

const histories = new Map(); // by the id of the plot; NaN stands for an interval with no measurement

function svgPath(history, maxValue) {
  const commands = history.map((value, index) => {
    if (!Number.isFinite(value)) return "";
    const age = history.length - 1 - index;
    const x = PLOT_AREA.right - (age * PLOT_AREA.width) / (NUM_PLOT_POINTS - 1);
    const y = PLOT_AREA.bottom - (PLOT_AREA.height * value) / maxValue;
    const continuesLine = Number.isFinite(history[index - 1]);
    return continuesLine ? `L${x} ${y}` : `M${x} ${y}h0`;
  });
  return commands.join("");
}

function plot(id, value, unit) {
  const history = [...(histories.get(id) ?? []), value].slice(-NUM_PLOT_POINTS);
  histories.set(id, history);
  const measured = history.filter(Number.isFinite);
  const maxValue = Math.max(1, ...measured);
  const format = (number) => `${number.toFixed(number < 10 ? 1 : 0)} ${unit}`;

  const figure = byId(id);
  figure.querySelector("path").setAttribute("d", svgPath(history, maxValue));
  figure.querySelector("text").textContent = format(maxValue);
  figure.querySelector("b").textContent = measured.length ? format(measured.at(-1)) : "–";
}

let previous = { samples: {}, time: NaN };

function drawPlots(metricsText, blocks, now) {
  const samples = Object.fromEntries(metricsText.split("\n").map((line) => line.split(" ")));
  const increase = (name) => Math.max(0, samples[`tokenbus_${name}`] - previous.samples[`tokenbus_${name}`]);
  const meanMs = (name) => (1000 * increase(`${name}_seconds_sum`)) / increase(`${name}_seconds_count`);
  const elapsedSeconds = (now - previous.time) / 1000;
  plot("throughput", increase("generation_tokens_total") / elapsedSeconds, "tokens/s");
  plot("first-token", meanMs("time_to_first_token"), "ms");
  plot("inter-token", meanMs("inter_token_latency"), "ms");
  plot("cache", (100 * (blocks.used + blocks.cached)) / blocks.total, "%");
  previous = { samples, time: now };
}

// Polling

function showState(text, className) {
  byId("state").textContent = text;
  byId("state").className = className;
}

async function poll() {
  try {
    const [statusResponse, metricsResponse] = await Promise.all([fetchApi("status"), fetchApi("metrics")]);
    const status = await statusResponse.json();
    const now = performance.now();
    drawPipeline(status, now);
    drawPlots(await metricsResponse.text(), status.blocks, now);
    byId("model").textContent = status.models.map((model) => model.name).join(", ");
    await fetchApi("health");
    const causes = status.models.filter((model) => !model.serving).map((model) => `${model.name}: ${model.cause}`);
    const troubles = [...causes, ...status.problems];
    showState(["serving", ...troubles].join("; "), troubles.length ? "bad" : "");
  } catch (error) {
    showState(error.message, "bad");
  }
  setTimeout(poll, POLL_INTERVAL_MS);
}

// The chat

async function* streamChat(messages, signal) {
  const body = JSON.stringify({ messages, temperature: 0.7, stream: true });
  const response = await fetchApi("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialEvent = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const events = (partialEvent + value).split("\n\n");
    partialEvent = events.pop();
    for (const event of events) {
      if (!event.startsWith("data: {")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0].delta;
    }
  }
}

const conversation = [];

async function sendMessage(content, signal) {
  const userMessage = { role: "user", content };
  const log = byId("log");
  const reasoning = createElement("p", { className: "reasoning" });
  const answer = createElement("p", { className: "assistant" });
  log.append(createElement("p", { className: "user" }, content), reasoning, answer);
  try {
    for await (const delta of streamChat([...conversation, userMessage], signal)) {
      if (delta.reasoning) reasoning.append(delta.reasoning);
      if (delta.content) answer.append(delta.content);
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") log.append(createElement("p", { className: "error" }, error.message));
  }
  if (answer.textContent) conversation.push(userMessage, { role: "assistant", content: answer.textContent });
}

let replyController = null; // set while a reply is streaming

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (replyController) {
    replyController.abort();
    return;
  }
  const content = byId("message").value.trim();
  if (!content) return;
  byId("message").value = "";
  byId("send").textContent = "Stop";
  replyController = new AbortController();
  await sendMessage(content, replyController.signal);
  byId("send").textContent = "Send";
  replyController = null;
});

poll();
