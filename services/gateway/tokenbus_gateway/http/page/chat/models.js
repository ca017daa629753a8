// The model picker. It offers the models that can chat, and their adapters.

import { get } from "../api.js";
import { byId, element } from "../dom.js";
import { load, save } from "../session.js";

const picker = byId("model");

let models = null; // entries of /v1/models; null until they are known
let listedFor = null; // what /status said of the models when they were fetched

/** The picked model's entry, if there is one. Until the models are known, it is the one from before the reload. */
export const pickedModel = () => (models ? models.find((model) => model.id === picker.value) : load("model", null));
export const hasNoChatModel = () => models?.length === 0;
export const takesPictures = (model) => model?.input_modalities?.includes("image") ?? false;

/** Each request for /v1/models is logged, so it is asked only when /status shows a change. */
export async function updateModels(report) {
  if (report.state !== "up") {
    listedFor = null;
    return;
  }
  const served = report.status.models;
  const summary = JSON.stringify(served.map((model) => [model.name, model.task, model.adapters, model.serving]));
  if (summary === listedFor || served.some((model) => !model.name)) return;
  let entries;
  try {
    entries = (await (await get("v1/models")).json()).data;
  } catch {
    return; // The next poll tries again.
  }
  listedFor = summary;

  // A model has no task until its scheduler has described it. Meanwhile it stays in the picker if it was there.
  const taskOf = (entry) => served.find((model) => model.name === (entry.parent ?? entry.id))?.task;
  const wasListed = (entry) => models?.some((model) => model.id === entry.id);
  const chatModels = entries.filter((entry) => (taskOf(entry) ? taskOf(entry) === "generate" : wasListed(entry)));
  if (chatModels.length || served.every((model) => model.task)) fillPicker(chatModels);
}

function fillPicker(entries) {
  const wanted = pickedModel()?.id;
  models = entries;
  picker.replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  if (models.some(({ id }) => id === wanted)) picker.value = wanted;
  picker.hidden = hasNoChatModel();
  byId("message").placeholder = hasNoChatModel() ? "This server has no chat model" : "Write a message";
  onPick();
}

function onPick() {
  save("model", pickedModel() ?? null);
  byId("attach").hidden = !takesPictures(pickedModel());
}

picker.addEventListener("change", onPick);
