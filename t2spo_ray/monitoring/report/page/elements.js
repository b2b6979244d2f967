// Building elements, and writing numbers. Text from runs reaches the page only as text nodes, through `make`.

const SVG_TAGS = ["svg", "g", "defs", "marker", "path", "line", "polyline", "polygon", "circle", "rect", "text"];
const byId = (id) => document.getElementById(id);

/** A new element. An attribute that is a function is a listener. Children that are false or absent are left out. */
function make(tag, attributes, ...children) {
  const svg = SVG_TAGS.includes(tag);
  const node = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

/** The node, with these children in place of its own. Lists of children are flattened. */
function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Show the tooltip beside a point of an element, or in a narrow window under the element or over it. */
function showTip({ clientX, clientY, currentTarget }, ...children) {
  const tip = fill(byId("tip"), ...children);
  tip.hidden = false;
  const room = { x: document.documentElement.clientWidth - tip.offsetWidth - 4, y: innerHeight - tip.offsetHeight - 4 };
  const beside = [clientX + 16, clientX - 16 - tip.offsetWidth].find((left) => left >= 0 && left <= room.x);
  const { top, bottom } = currentTarget.getBoundingClientRect();
  const clear = bottom <= room.y ? bottom : top - tip.offsetHeight;
  tip.style.left = `${beside ?? Math.max(0, room.x / 2)}px`;
  tip.style.top = `${Math.max(0, Math.min(known(beside) ? clientY + 12 : clear, room.y))}px`;
}

/** The point beside which a node's tooltip goes when it has the keyboard's focus. */
function cornerOf(node) {
  const { right, top } = node.getBoundingClientRect();
  return { clientX: right, clientY: top, currentTarget: node };
}

/** Where a pointer event is, in an SVG's own units. */
const pointIn = (svg, { clientX, clientY }) =>
  new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());

function hideTip() {
  byId("tip").hidden = true;
}

/** A table row of a label and some values. */
const row = (label, ...values) =>
  make(
    "tr",
    {},
    make("th", {}, label),
    values.map((value) => make("td", {}, value)),
  );

const known = (value) => value !== null && value !== undefined;
const number = (value, digits = 3) => (known(value) ? `${+value.toPrecision(digits)}`.replace(/^-/, "−") : "?");
const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);
const percent = (share) => `${number(100 * share)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => sum(values) / values.length;
const excerpt = (text, most = 300) => (text.length > most ? `${text.slice(0, most)}…` : text);
const distinct = (values) => [...new Set(values)];
