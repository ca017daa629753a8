// The notice above the message box: an error or a hint, with the ways on from it.

import { button, byId, element } from "../dom.js";

/** `actions` maps the label of each button to its function. */
export function showNotice(text, { tone = "bad", actions = {} } = {}) {
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  const dismiss = button("×", clearNotice, { class: "quiet dismiss", "aria-label": "Dismiss" });
  const notice = element("div", { class: "notice", "data-tone": tone }, element("p", {}, text), ...buttons, dismiss);
  byId("notice").replaceChildren(notice);
}

export function clearNotice() {
  if (byId("notice").contains(document.activeElement)) byId("message").focus();
  byId("notice").replaceChildren();
}
