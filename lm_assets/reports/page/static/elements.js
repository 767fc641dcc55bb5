// Elements, controls and tables. A string always becomes a text node, so a user's text stays text.

/** `el("td.number", {title: "..."}, "text", child)`. Children that are null or false are skipped. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  const options = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(options)) {
    if (name === "style") Object.entries(value).forEach((entry) => node.style.setProperty(...entry));
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  return fill(node, ...rest);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const count = (value) => Math.round(value).toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function figure(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 0.00005)) return value.toExponential(1);
  return size >= 1000 ? count(value) : value.toFixed(size >= 100 ? 1 : size && size < 0.001 ? 4 : 3);
}

const signed = (value) => (value > 0 ? "+" : "") + figure(value);

function withInterval(score, format = figure) {
  if (!score) return "–";
  const interval = score.low != null && el("small", `${format(score.low)} to ${format(score.high)}`);
  return el("span.estimate", el("b", format(score.value)), " ", interval);
}

/** A message, in which `backticks` mark code. */
const prose = (text) => text.split("`").map((part, at) => (at % 2 ? el("code", part) : part));

function panel(title, note, ...children) {
  return el(".panel", el("h3", title), note && el("p.note", prose(note)), children);
}

/** Lets a line break after each underscore. */
const breakable = (text) => text.split(/(?<=_)/).map((part, at) => [at > 0 && el("wbr"), part]);
const link = (text, onclick) => el("button.link", { onclick }, breakable(text));

/** `options` are pairs of a value and its text. */
function choice(name, options, chosen, change) {
  const select = el(
    "select",
    { "aria-label": name },
    options.map(([, text]) => el("option", text)),
  );
  select.selectedIndex = Math.max(
    options.findIndex(([value]) => value === chosen),
    0,
  );
  select.addEventListener("change", () => change(options[select.selectedIndex][0]));
  return el("label.choice", el("span", name), select);
}

const TABLE_ROWS = 500;

/** A column has a `title` and a `cell` function. One with a `key` function can be sorted by it. */
function table(columns, rows) {
  const body = el("tbody");
  const draw = (ordered) => {
    const cell = (row, column) => el(column.number ? "td.number" : "td", null, column.cell(row));
    const rest = ordered.length - TABLE_ROWS;
    fill(
      body,
      ordered.slice(0, TABLE_ROWS).map((row) =>
        el(
          "tr",
          columns.map((column) => cell(row, column)),
        ),
      ),
      rest > 0 && el("tr", el("td.note", { colspan: columns.length }, `and ${count(rest)} more`)),
    );
  };
  const headers = columns.map((column) => {
    const sort = () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const order = (a, b) => (a > b) - (a < b);
      draw([...rows].sort((a, b) => sign * order(column.key(a) ?? Infinity, column.key(b) ?? Infinity)));
    };
    const title =
      column.key && rows.length > 1 ? el("button", { onclick: sort }, column.title) : column.title;
    const header = el(column.number ? "th.number" : "th", { scope: "col" }, title);
    return header;
  });
  draw(rows);
  return el(".scrolls", { tabindex: 0 }, el("table", el("thead", el("tr", headers)), body));
}

function numberColumn(title, key, format = figure) {
  return { title, key, number: true, cell: (row) => (key(row) == null ? "–" : format(key(row))) };
}

/** A box that is drawn once it has a width, and again whenever that changes. */
function responsive(selector, draw) {
  const box = el(selector);
  let drawn = 0;
  new ResizeObserver(() => {
    if (box.clientWidth && box.clientWidth !== drawn) {
      drawn = box.clientWidth;
      requestAnimationFrame(() => fill(box, draw(drawn)));
    }
  }).observe(box);
  return box;
}
