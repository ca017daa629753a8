// The live page. Whatever comes from the server or the model is set as text, never as markup.

const POINTS = 60, POLL_MS = 1000, GONE_MS = 10000;
const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const members = new Map(); // by id, each with the time at which it was last listed

function drawPipeline(status, now) {
  for (const member of status.members) members.set(member.id, { ...member, listed: now });
  for (const list of byId("pipeline").querySelectorAll("ul")) list.replaceChildren();
  for (const [id, member] of members) {
    const gone = member.listed < now;
    const waiting = member.role === "scheduler" ? `, ${status.waiting} waiting` : "";
    const load = gone ? "left" : `${member.running} request${member.running === 1 ? "" : "s"}${waiting}`;
    const card = element("li", { className: gone ? "gone" : member.running ? "busy" : "" }, load);
    card.append(element("small", {}, `${member.host} · pid ${member.pid}`));
    if (member.blocks && !gone) card.append(element("meter", { max: member.blocks.total, value: member.blocks.used }));
    byId(member.role).append(card);
    if (now - member.listed > GONE_MS) members.delete(id);
  }
}

const histories = {};

function plot(id, value, unit) {
  const history = (histories[id] = [...(histories[id] ?? []), value].slice(-POINTS));
  const known = history.filter(Number.isFinite), top = Math.max(1, ...known);
  const worded = (number) => `${number.toFixed(number < 10 ? 1 : 0)} ${unit}`;
  const steps = history.map((each, index) => {
    if (!Number.isFinite(each)) return "";
    const x = 298 - ((history.length - 1 - index) * 296) / (POINTS - 1), y = 78 - (64 * each) / top;
    return Number.isFinite(history[index - 1]) ? `L${x} ${y}` : `M${x} ${y}h0`;
  });
  byId(id).querySelector("path").setAttribute("d", steps.join(""));
  byId(id).querySelector("text").textContent = worded(top);
  byId(id).querySelector("b").textContent = known.length ? worded(known.at(-1)) : "–";
}

let earlier = {};

function drawPlots(text, { blocks }, now) {
  const samples = { ...Object.fromEntries(text.split("\n").map((line) => line.split(" "))), now };
  const growth = (name) => Math.max(0, samples[`tokenbus_${name}`] - earlier[`tokenbus_${name}`]);
  const meanMs = (name) => (1000 * growth(`${name}_seconds_sum`)) / growth(`${name}_seconds_count`);
  plot("throughput", (1000 * growth("generation_tokens_total")) / (now - earlier.now), "tokens/s");
  plot("first", meanMs("time_to_first_token"), "ms");
  plot("gap", meanMs("inter_token_latency"), "ms");
  plot("cache", (100 * (blocks.used + blocks.cached)) / blocks.total, "%");
  earlier = samples;
}

async function poll() {
  try {
    const [status, metrics] = await Promise.all([call("status"), call("metrics")]);
    const roster = await status.json(), now = performance.now();
    drawPipeline(roster, now);
    drawPlots(await metrics.text(), roster, now);
    byId("model").textContent ||= (await (await call("v1/models")).json()).data[0].id;
    await call("health");
    Object.assign(byId("state"), { textContent: "serving", className: "" });
  } catch (error) {
    Object.assign(byId("state"), { textContent: error.message, className: "bad" });
  }
  setTimeout(poll, POLL_MS);
}

async function* deltas(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0].delta;
    }
  }
}

const conversation = [];
let replying = null;

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (replying) return replying.abort();
  const asked = { role: "user", content: byId("line").value.trim() }, log = byId("log");
  if (!asked.content) return;
  const [reasoning, answer] = ["reasoning", "assistant"].map((className) => element("p", { className }));
  log.append(element("p", { className: "user" }, asked.content), reasoning, answer);
  [byId("line").value, byId("send").textContent, replying] = ["", "Stop", new AbortController()];
  try {
    const body = JSON.stringify({ messages: [...conversation, asked], temperature: 0.7, stream: true });
    for await (const delta of deltas(await call("v1/chat/completions", { method: "POST", body, signal: replying.signal }))) {
      if (delta.reasoning) reasoning.append(delta.reasoning);
      if (delta.content) answer.append(delta.content);
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") log.append(element("p", { className: "error" }, error.message));
  }
  if (answer.textContent) conversation.push(asked, { role: "assistant", content: answer.textContent });
  [byId("send").textContent, replying] = ["Send", null];
});

poll();
