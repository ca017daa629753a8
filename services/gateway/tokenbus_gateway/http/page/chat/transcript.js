// Draws the turns of the chat. A turn keeps its elements, so a selection or an open fold lasts while a reply grows.

import { button, byId, element, plural, setText } from "../dom.js";
import { copyButton } from "./clipboard.js";
import { renderMarkdown } from "./markdown.js";
import { pictureElement } from "./pictures.js";

const views = new WeakMap(); // by turn

export function showTranscript({ turns, numForgotten }, onRetry) {
  const transcript = byId("transcript");
  for (const [index, turn] of turns.entries()) {
    if (!views.has(turn)) views.set(turn, new TurnView(turn, onRetry));
    const view = views.get(turn);
    view.update({ isLast: index === turns.length - 1, isForgotten: index < numForgotten });
    const shown = transcript.children[index];
    if (shown !== view.root) transcript.insertBefore(view.root, shown ?? null);
  }
  while (transcript.children.length > turns.length) transcript.lastChild.remove();
  byId("welcome").hidden = turns.length > 0;
}

/** A screen reader gets a reply once it is whole, and not token by token. */
export function announce(reply) {
  byId("announcement").textContent = `${reply.text} ${endingNote(reply)}`;
}

function endingNote(reply) {
  switch (reply.ending) {
    case null:
      return "";
    case "length":
      return "The reply was cut: it reached the end of the context.";
    case "stopped":
      return "You stopped this reply.";
    case "reloaded":
      return "The reply was cut: the page was reloaded.";
    case "error":
      return `The reply was cut: ${reply.error}.`;
    default:
      return reply.text.trim() ? "" : "The model gave no answer.";
  }
}

function describeSpeed({ numTokens, tokensPerSecond }) {
  const count = numTokens ? plural(numTokens, "token") : "";
  return tokensPerSecond ? `${count} · ${tokensPerSecond.toFixed(1)} tokens/s` : count;
}

function promptElement({ text, pictures }) {
  return element(
    "article",
    { class: "prompt", "aria-label": "You" },
    element("div", { class: "pictures" }, ...pictures.map(pictureElement)),
    element("p", { dir: "auto" }, text),
  );
}

class TurnView {
  constructor({ prompt, reply }, onRetry) {
    this.reply = reply;
    this.isFinal = false;
    this.reasoningLabel = element("summary", {});
    this.reasoning = element("div", { class: "markdown" });
    this.fold = element("details", {}, this.reasoningLabel, this.reasoning);
    this.answer = element("div", { class: "markdown answer" });
    this.note = element("p", { class: "ending" });
    this.speed = element("span", {});
    this.copy = copyButton("Copy reply", () => reply.text);
    this.retry = button("Retry", onRetry, { class: "quiet" });
    this.retry.addEventListener("click", () => byId("scroller").focus()); // The button goes with its reply.
    this.forgotten = element("p", { class: "forgotten-note" }, "The model no longer sees this");

    const footer = element("footer", {}, this.speed, this.copy, this.retry);
    const attributes = { class: "reply", "aria-label": reply.model ?? "The model" };
    this.article = element("article", attributes, this.fold, this.answer, this.note, footer);
    this.root = element("div", { class: "turn" }, promptElement(prompt), this.article, this.forgotten);
  }

  update({ isLast, isForgotten }) {
    const { reply } = this;
    const isStreaming = !reply.ending;
    this.retry.hidden = isStreaming || !isLast;
    this.forgotten.hidden = !isForgotten;
    this.root.classList.toggle("forgotten", isForgotten);
    if (this.isFinal) return;

    this.isFinal = !isStreaming;
    this.article.setAttribute("aria-busy", isStreaming);
    this.fold.hidden = !reply.reasoning.trim();
    setText(this.reasoningLabel, isStreaming && !reply.text ? "Reasoning…" : "Reasoning");
    renderMarkdown(this.reasoning, reply.reasoning);
    renderMarkdown(this.answer, reply.text);
    setText(this.note, endingNote(reply));
    this.note.classList.toggle("error", reply.ending === "error");
    setText(this.speed, describeSpeed(reply));
    this.copy.hidden = isStreaming || !reply.text;
  }
}

byId("base-url").textContent = new URL("v1", location.href).href;
