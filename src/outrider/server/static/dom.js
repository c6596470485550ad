// Strings become text nodes here, so nothing that a user or a model writes is parsed as markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export const figure = (value, digits, unit = "") => (Number.isFinite(value) ? value.toFixed(digits) + unit : "–");

/** Unlike `disabled`, this leaves the keyboard's focus on the button. Its handler must ignore the click. */
export const dim = (button, isDimmed) => button.setAttribute("aria-disabled", isDimmed);

/** Makes a parent's children equal to `nodes`, from an index on. What is unchanged keeps its focus and selection. */
export function patch(parent, nodes, from = 0) {
  const old = [...parent.childNodes].slice(from);
  nodes.forEach((node, i) => {
    if (!old[i]) parent.append(node);
    else if (!old[i].cloneNode().isEqualNode(node.cloneNode())) old[i].replaceWith(node);
    else if (!old[i].isEqualNode(node)) patch(old[i], [...node.childNodes]);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
