// Saves the chat and the draft for a reload. Text goes to sessionStorage, and pictures are named there by their ids.

import { load, save } from "../session.js";
import { hasOutput } from "./completion.js";
import { deleteOldPictures, loadPictures } from "./picture_store.js";

const pack = ({ text, pictures }) => ({ text, pictureIds: pictures.map(({ id }) => id) });
const unpack = async ({ text, pictureIds }) => ({ text, pictures: await loadPictures(pictureIds) });
const unpackTurn = async ({ prompt, reply }) => ({ prompt: await unpack(prompt), reply });

/** Returns false if the browser would not keep them. */
export function saveChat({ turns, numForgotten }, draft) {
  const packedTurns = turns.map(({ prompt, reply }) => ({ prompt: pack(prompt), reply }));
  return save("chat", { turns: packedTurns, numForgotten, draft: pack(draft) });
}

/** Gives the chat, and the drafts that belong in the box, the latest first. */
export async function loadChat() {
  const saved = load("chat", { turns: [], numForgotten: 0, draft: { text: "", pictureIds: [] } });
  const turns = await Promise.all(saved.turns.map(unpackTurn));
  const drafts = [await unpack(saved.draft)];
  deleteOldPictures();

  const lastReply = turns.at(-1)?.reply;
  if (lastReply && !lastReply.ending) {
    lastReply.ending = "reloaded";
    if (!hasOutput(lastReply)) drafts.push(turns.pop().prompt);
  }
  return { chat: { turns, numForgotten: saved.numForgotten }, drafts };
}
