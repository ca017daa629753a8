// Helpers that build elements. A string is always set as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svgElement(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(label, onClick, attributes = {}) {
  const node = element("button", { type: "button", ...attributes }, label);
  node.addEventListener("click", onClick);
  return node;
}

/** Leaves equal text alone, which keeps a selection, and keeps a screen reader from saying it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** As replaceChildren, but it changes nodes in place, so a screen reader keeps its position. It copies no listeners. */
export function updateChildren(parent, nodes) {
  for (const [index, node] of nodes.entries()) {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(node);
    else if (shown.nodeName !== node.nodeName) shown.replaceWith(node);
    else if (node instanceof Text) setText(shown, node.data);
    else updateElement(shown, node);
  }
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function updateElement(shown, node) {
  for (const name of shown.getAttributeNames()) {
    if (!node.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) shown.setAttribute(name, value);
  updateChildren(shown, [...node.childNodes]);
}

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
