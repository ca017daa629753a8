// Asks for the API key while the server wants one.

import { hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { pollNow } from "./server/poll.js";

const form = byId("key-form");
const input = byId("key");

export function showKeyForm(report) {
  const needsKey = report.state === "unauthorized";
  const isAppearing = needsKey && form.hidden;
  const hadFocus = form.contains(document.activeElement);
  form.hidden = !needsKey;
  byId("forget-key").hidden = !hasKey();
  setText(byId("key-label"), hasKey() ? "That API key was refused. Try another." : "This server needs an API key.");
  if (isAppearing && !byId("message").value) input.focus();
  if (hadFocus && !needsKey) byId("message").focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(input.value.trim());
  input.value = "";
  pollNow();
});

byId("forget-key").addEventListener("click", () => {
  setKey("");
  byId("settings").close();
  pollNow();
});
