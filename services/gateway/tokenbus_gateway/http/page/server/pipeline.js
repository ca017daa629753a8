// Draws each model's pipeline: its services in the order in which a request passes them, and their processes.

import { byId, element, plural, updateChildren } from "../dom.js";
import { Membership } from "./membership.js";

const ROLES = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"];

let memberships = new Map(); // by the model's name

export function showPipelines(report) {
  if (report.state !== "up") {
    memberships.clear(); // What became of the members meanwhile is not known.
    return;
  }
  const { models } = report.status;
  memberships = new Map(models.map(({ name }) => [name, memberships.get(name) ?? new Membership()]));
  updateChildren(byId("pipelines"), models.map((model) => pipeline(model, report)));
}

function pipeline(model, { status, time }) {
  const { left, hasScheduler, isRejoining } = memberships.get(model.name).update(model.members, time);
  const hosts = new Set([...status.members, ...left].map((member) => member.host));
  const address = (member) => (hosts.size > 1 ? `${member.host} · pid ${member.pid}` : `pid ${member.pid}`);

  function stage(role) {
    const hasRole = (member) => member.role === role;
    let ready = model.members.filter(hasRole);
    if (role === "gateway" && !ready.length) ready = status.members.filter(hasRole); // One has just answered.

    const rows = [
      ...ready.map((member) => row(member.running ? "busy" : "idle", describeLoad(member, model), address(member))),
      ...left.filter(hasRole).map((member) => row("left", "left", address(member))),
    ];
    const state = ready.length ? "ready" : emptyStageState(role, hasScheduler, isRejoining);
    if (!ready.length) rows.unshift(row(state, state === "missing" ? "none ready" : state, ""));
    return element("li", { class: state }, element("h3", {}, role), element("ul", {}, ...rows));
  }

  const title = element("h2", {}, "Pipeline ", element("small", {}, model.name ?? ""));
  return element("section", {}, title, element("ol", { class: "pipeline" }, ...ROLES.map(stage)));
}

function emptyStageState(role, hasScheduler, isRejoining) {
  if (role === "scheduler") return "missing";
  if (!hasScheduler) return "unknown";
  return isRejoining ? "joining" : "missing";
}

function describeLoad(member, model) {
  const facts = [member.running ? plural(member.running, "request") : "idle"];
  if (member.role === "scheduler" && model.waiting) facts.push(`${model.waiting} waiting`);
  if (member.phase && member.phase !== "both") facts.push(member.phase);
  if (member.rank) facts.push(`rank ${member.rank}`);
  return facts.join(" · ");
}

function row(state, text, address) {
  return element("li", { class: state }, element("span", {}, text), " ", element("small", {}, address));
}
