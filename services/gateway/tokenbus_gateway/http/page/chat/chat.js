// The chat's turns, and what the user can do with them: send, stop, try again, make room, and begin anew.

import { byId } from "../dom.js";
import { emptyReply, hasOutput, requestBody, streamReply } from "./completion.js";
import { clearDraft, currentDraft, restoreDraft, showIsReplying, whenPicturesAreRead } from "./composer.js";
import { hasNoChatModel, pickedModel, takesPictures } from "./models.js";
import { clearNotice, showNotice } from "./notice.js";
import { deletePictures } from "./picture_store.js";
import { loadChat, saveChat } from "./saved_chat.js";
import { followLatest } from "./scrolling.js";
import { currentSettings } from "./settings.js";
import { announce, showTranscript } from "./transcript.js";

const REDRAW_INTERVAL_MS = 50;
// The gateway's limits on the number and the bytes of a request's images have no error code of their own.
const TOO_MANY_PICTURES = /images; the limit is|images pass the limit/;

// A turn is { prompt, reply }. The first `numForgotten` turns are still shown, and no longer sent.
let chat = { turns: [], numForgotten: 0 };
let replyController = null; // set while a reply streams
let redrawTimer = null;

const save = () => saveChat(chat, currentDraft());
const show = () => showTranscript(chat, retry);

/** Tokens may come far faster than it is worth drawing them. */
function showSoon() {
  redrawTimer ??= setTimeout(() => {
    redrawTimer = null;
    show();
  }, REDRAW_INTERVAL_MS);
}

export async function startChat() {
  const loading = restore();
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    loading.then(whenPicturesAreRead).then(send);
  });
  await loading;

  byId("stop").addEventListener("click", stop);
  byId("new-chat").addEventListener("click", newChat);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !byId("settings").open) stop();
  });
  // A phone may discard a hidden tab without a pagehide event.
  document.addEventListener("visibilitychange", save);
  addEventListener("pagehide", save);
}

async function restore() {
  const saved = await loadChat();
  chat = saved.chat;
  saved.drafts.forEach(restoreDraft);
  show();
}

async function send() {
  const { text, pictures } = currentDraft();
  if (!text.trim() && !pictures.length) return;
  if (replyController) {
    showNotice("Your message stays in the box. Send it when this reply has ended, or stop that.", { tone: "warning" });
    return;
  }
  const prompt = { text: text.trim() ? text.trimEnd() : "", pictures };
  if (!canAnswer(prompt)) return;
  clearDraft();
  await answer(prompt, { onNoReply: () => restoreDraft(prompt), again: send });
}

/** Replaces the last reply. */
async function retry() {
  if (replyController || !canAnswer(chat.turns.at(-1).prompt)) return;
  const oldTurn = chat.turns.pop();
  chat.numForgotten = Math.min(chat.numForgotten, chat.turns.length);
  await answer(oldTurn.prompt, { onNoReply: () => chat.turns.push(oldTurn), again: retry });
}

function canAnswer(prompt) {
  const model = pickedModel();
  if (hasNoChatModel()) {
    showNotice("This server has no chat model. It serves only embeddings or reranking.");
    return false;
  }
  if (prompt.pictures.length && !takesPictures(model)) {
    showNotice(`${model?.id ?? "The model"} does not take pictures. Remove them, or pick another model.`);
    return false;
  }
  return true;
}

/** Adds a turn. If nothing of its reply comes, the turn is taken back and `onNoReply` is called. */
async function answer(prompt, { onNoReply, again }) {
  const ownChat = chat;
  const model = pickedModel();
  const reply = emptyReply(model);
  const numOlderTurns = chat.turns.length - chat.numForgotten;
  chat.turns.push({ prompt, reply });
  const body = requestBody(chat.turns.slice(chat.numForgotten), model, currentSettings());

  clearNotice();
  show();
  followLatest();
  const error = await receive(body, reply);
  if (chat !== ownChat) return; // New chat was pressed.

  clearNotice();
  const wasCutOff = reply.ending === "error" || reply.ending === "stopped";
  if (wasCutOff && !hasOutput(reply)) {
    chat.turns.pop();
    onNoReply();
    if (error) showRefusal(error, numOlderTurns, again);
  } else {
    announce(reply);
    if (reply.ending === "length") offerRoom("The context is full.", numOlderTurns, retry);
  }
  show();
  if (!save()) showUnsavedWarning();
}

/** Streams into `reply` and sets its ending. Returns the error that ended it, if one did. */
async function receive(body, reply) {
  replyController = new AbortController();
  const { signal } = replyController;
  showIsReplying(true);
  try {
    reply.ending = await streamReply(body, reply, signal, showSoon);
    return null;
  } catch (error) {
    reply.ending = signal.aborted ? "stopped" : "error";
    if (signal.aborted) return null;
    reply.error = error.message;
    return error;
  } finally {
    replyController = null;
    showIsReplying(false);
  }
}

function showRefusal(error, numOlderTurns, again) {
  if (error.code === "context_length_exceeded") {
    offerRoom(`The context is full (${error.message}).`, numOlderTurns, again);
  } else if (error.status === 413) {
    offerRoom(`The chat is too large to send (${error.message}).`, numOlderTurns, again);
  } else if (TOO_MANY_PICTURES.test(error.message)) {
    const olderTurns = chat.turns.slice(chat.numForgotten, chat.numForgotten + numOlderTurns);
    const canForgetPictures = olderTurns.some(({ prompt }) => prompt.pictures.length);
    const cause = `The chat has too many pictures (${error.message}).`;
    offerRoom(cause, canForgetPictures ? numOlderTurns : 0, again, "Send fewer at once.");
  } else {
    showNotice(`No reply: ${error.message}.`, { actions: { "Try again": again } });
  }
}

/** `advice` is shown when there are no older turns to forget. */
function offerRoom(cause, numOlderTurns, again, advice = "Ask for less at once, or shorten the message.") {
  function forgetOlderHalf() {
    chat.numForgotten += Math.ceil(numOlderTurns / 2);
    clearNotice();
    show();
    again();
  }
  const actions = {};
  if (numOlderTurns) actions["Forget older messages and go on"] = forgetOlderHalf;
  if (chat.turns.length) actions["Start a new chat"] = newChat;
  showNotice(numOlderTurns ? cause : `${cause} ${advice}`, { tone: "warning", actions });
}

function showUnsavedWarning() {
  const hasOtherNotice = byId("notice").hasChildNodes();
  if (!hasOtherNotice) showNotice("This browser cannot keep the chat through a reload.", { tone: "warning" });
}

function stop() {
  replyController?.abort();
}

/** The draft stays in the box. */
function newChat() {
  stop();
  deletePictures(chat.turns.flatMap(({ prompt }) => prompt.pictures));
  chat = { turns: [], numForgotten: 0 };
  clearNotice();
  show();
  save();
  byId("message").focus();
}
