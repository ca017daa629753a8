// Turns a file into a picture, { id, name, url }, whose data: URL is small enough to send with every turn.

import { element } from "../dom.js";

const MAX_SIDE_PIXELS = 1536;
const MAX_PNG_URL_CHARS = 500000;
const JPEG_QUALITY = 0.85;

/** Throws if the browser cannot decode the file. The picture is upright, and has none of the file's metadata. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE_PIXELS / Math.max(bitmap.width, bitmap.height));
  const width = Math.max(1, Math.round(bitmap.width * scale));
  const height = Math.max(1, Math.round(bitmap.height * scale));

  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would turn transparent parts black.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();

  const id = crypto.getRandomValues(new Uint32Array(4)).join("-"); // randomUUID needs HTTPS.
  return { id, name: file.name, url: encode(canvas, file.type) };
}

/** PNG keeps the text of a screenshot sharp. */
function encode(canvas, fileType) {
  const png = fileType === "image/jpeg" ? null : canvas.toDataURL("image/png");
  const isSmall = png && png.length <= MAX_PNG_URL_CHARS;
  return isSmall ? png : canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

export const pictureElement = (picture) => element("img", { src: picture.url, alt: picture.name });
