// A button that copies text.

import { button, element } from "../dom.js";

const CONFIRM_MS = 1500;

export function copyButton(label, getText) {
  async function onClick() {
    const isCopied = await copy(getText());
    node.textContent = isCopied ? "Copied" : "Not copied";
    node.focus({ preventScroll: true });
    setTimeout(() => (node.textContent = "Copy"), CONFIRM_MS);
  }
  const node = button("Copy", onClick, { class: "quiet", "aria-label": label });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text); // The Clipboard API needs HTTPS or localhost.
  }
}

function copyBySelection(text) {
  const source = element("textarea", { class: "offscreen", readonly: "" }, text);
  document.body.append(source);
  source.select();
  const isCopied = document.execCommand("copy");
  source.remove();
  return isCopied;
}
