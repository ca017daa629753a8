// The message box and its pictures, which together are the draft: { text, pictures }.

import { button, byId, element } from "../dom.js";
import { pickedModel, takesPictures } from "./models.js";
import { clearNotice, showNotice } from "./notice.js";
import { deletePictures, storePicture } from "./picture_store.js";
import { pictureElement, readPicture } from "./pictures.js";

const box = byId("message");
const touchScreen = matchMedia("(pointer: coarse)");

let pictures = [];
let reading = Promise.resolve(); // Files are read one after another, so they keep their order.

export const currentDraft = () => ({ text: box.value, pictures });
export const whenPicturesAreRead = () => reading;

export function clearDraft() {
  box.value = "";
  setPictures([]);
  fitBox();
}

/** Puts a message back in the box, ahead of whatever was written since. */
export function restoreDraft(message) {
  box.value = [message.text, box.value].filter(Boolean).join("\n\n");
  setPictures([...message.pictures, ...pictures]);
  fitBox();
}

/** Stop is a button of its own, so that the second click of a double click on Send cannot land on it. */
export function showIsReplying(isReplying) {
  if (document.activeElement === byId("stop")) box.focus();
  byId("stop").hidden = !isReplying;
  byId("send").setAttribute("aria-disabled", isReplying);
}

function fitBox() {
  if (CSS.supports("field-sizing", "content")) return;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function setPictures(newPictures) {
  pictures = newPictures;
  byId("attachments").replaceChildren(...pictures.map(attachment));
}

function attachment(picture) {
  function remove() {
    setPictures(pictures.filter((other) => other !== picture));
    deletePictures([picture]);
    box.focus();
  }
  return element("li", {}, pictureElement(picture), button("×", remove, { "aria-label": `Remove ${picture.name}` }));
}

function addFiles(files) {
  if (!takesPictures(pickedModel())) {
    showNotice(`${pickedModel()?.id ?? "The model"} does not take pictures.`);
    return;
  }
  clearNotice();
  for (const file of files) reading = reading.then(() => addFile(file));
}

async function addFile(file) {
  const picture = await readPicture(file).catch(() => null);
  if (!picture) {
    showNotice(`${file.name} cannot be read as a picture. Use PNG, JPEG, WebP or GIF.`);
    return;
  }
  const isStored = await storePicture(picture);
  if (!isStored) showNotice(`This browser cannot keep ${file.name} through a reload.`, { tone: "warning" });
  setPictures([...pictures, picture]);
}

box.addEventListener("input", fitBox);
box.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey) return;
  const confirmsInputMethod = event.isComposing || event.keyCode === 229; // Safari gives only the second sign.
  const isNewline = touchScreen.matches && !event.ctrlKey && !event.metaKey; // A phone has no Shift+Enter.
  if (confirmsInputMethod || isNewline) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  addFiles([...target.files]);
  target.value = "";
});

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs add a picture of the text that was copied.
  const isRichText = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isRichText) return;
  event.preventDefault();
  addFiles([...files]);
});

document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("composer").classList.add("drop-target");
});
document.addEventListener("dragleave", () => byId("composer").classList.remove("drop-target"));
document.addEventListener("drop", (event) => {
  byId("composer").classList.remove("drop-target");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // The browser would leave the page to show the file.
  addFiles([...event.dataTransfer.files]);
});
