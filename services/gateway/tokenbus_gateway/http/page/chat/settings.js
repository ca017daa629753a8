// The dialog with the system prompt and the temperature.

import { byId } from "../dom.js";
import { load, save } from "../session.js";

const systemPrompt = byId("system-prompt");
const temperature = byId("temperature");

export const currentSettings = () => ({ systemPrompt: systemPrompt.value, temperature: temperature.valueAsNumber });

function showTemperature() {
  byId("temperature-value").textContent = temperature.valueAsNumber.toFixed(1);
}

const saved = load("settings", currentSettings());
systemPrompt.value = saved.systemPrompt;
temperature.value = saved.temperature;
showTemperature();

byId("open-settings").addEventListener("click", () => byId("settings").showModal());
byId("settings").addEventListener("input", () => {
  showTemperature();
  save("settings", currentSettings());
});
