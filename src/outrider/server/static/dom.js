// Strings become text nodes here, so nothing that a user or a model writes is parsed as markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export const figure = (value, digits, unit = "") => (Number.isFinite(value) ? value.toFixed(digits) + unit : "–");

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
