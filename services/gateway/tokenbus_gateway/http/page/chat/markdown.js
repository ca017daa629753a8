// Renders the model's Markdown. Its HTML is shown as text, its images become links, and only web and mail links work.

import { element } from "../dom.js";
import markdownIt from "../vendor/markdown-it.js";
import { copyButton } from "./clipboard.js";

const parser = markdownIt({ html: false, linkify: true, breaks: true });
const { escapeHtml } = parser.utils;

parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.linkify.set({ fuzzyLink: false }); // "setup.py" is a file far more often than a host.

parser.renderer.rules.image = (tokens, index) => {
  const image = tokens[index];
  return `<a href="${escapeHtml(image.attrGet("src"))}">${escapeHtml(image.content || "image")}</a>`;
};

// The Content-Security-Policy forbids the style attribute with which a table's cells are aligned.
parser.core.ruler.push("align_by_class", ({ tokens }) => {
  for (const token of tokens) {
    const style = token.attrGet("style");
    if (style) token.attrs = [["class", style.replace("text-align:", "align-")]];
  }
});

const sources = new WeakMap(); // by block: its HTML as the parser gave it

/** Only blocks that have changed are replaced, so earlier ones can be selected and copied while a reply streams. */
export function renderMarkdown(container, text) {
  const template = document.createElement("template");
  template.innerHTML = parser.render(text); // the page's only use of innerHTML
  const blocks = [...template.content.children];

  for (const [index, block] of blocks.entries()) {
    const source = block.outerHTML;
    const shown = container.children[index];
    if (shown && sources.get(shown) === source) continue;
    const wrapper = decorate(block);
    sources.set(wrapper, source);
    if (shown) shown.replaceWith(wrapper);
    else container.append(wrapper);
  }
  while (container.children.length > blocks.length) container.lastChild.remove();
}

function decorate(block) {
  const wrapper = element("div", { dir: "auto" }, block);
  for (const link of wrapper.querySelectorAll("a")) {
    link.target = "_blank";
    link.rel = "noopener noreferrer";
    link.title = link.href;
  }
  for (const pre of wrapper.querySelectorAll("pre")) pre.replaceWith(codeBlock(pre.firstElementChild));
  return wrapper;
}

function codeBlock(code) {
  const language = code.className.replace("language-", "");
  const text = code.textContent.replace(/\n$/, ""); // A terminal would run a pasted line that ends in a newline.
  const bar = element("div", { class: "bar" }, element("span", {}, language), copyButton("Copy code", () => text));
  const pre = element("pre", { tabindex: 0 }, element("code", {}, text)); // The keyboard can then scroll long lines.
  return element("div", { class: "code", dir: "ltr" }, bar, pre);
}
