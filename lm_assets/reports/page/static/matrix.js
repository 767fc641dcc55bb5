// The confusion matrix. Only its cells that hold rows are elements, so many labels cost little.

const MATRIX_LABELS = 150;
const FEW_LABELS = 14;
const ELSEWHERE = Symbol("an answer that has no column");

/** Each pair of a reference and an answer that occurs, the commonest first. */
function labelPairs(cards, ours) {
  const pairs = new Map();
  for (const card of cards.filter((card) => card.answers[ours])) {
    const [reference, answer] = [card.label, card.answers[ours].label];
    const key = JSON.stringify([reference, answer]);
    if (!pairs.has(key)) pairs.set(key, { reference, answer, rows: 0 });
    pairs.get(key).rows += 1;
  }
  return [...pairs.values()].sort((a, b) => b.rows - a.rows);
}

/** `pick(title, reference, isAnswer)` is called for a click. */
function confusionMatrix(pairs, pick) {
  const references = new Set(pairs.map((pair) => pair.reference));
  const mistakes = pairs.filter((pair) => pair.reference !== pair.answer);
  const confused = [...mistakes, ...pairs].flatMap((pair) => [pair.reference, pair.answer]);
  const ranked = [...new Set(confused)].filter((label) => references.has(label));
  const [grid, readout] = [el("div"), el("p.readout", "Click a cell or a label to read its rows.")];
  const show = (size) => {
    const labels = ranked.slice(0, size).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    fill(
      grid,
      responsive(".matrix-frame", (width) => matrixGrid(labels, pairs, width, readout, pick)),
    );
  };
  const sizes = [...new Set([FEW_LABELS, MATRIX_LABELS].map((size) => Math.min(size, ranked.length)))];
  const named = (size) => [size, size === ranked.length ? `all ${size}` : `the ${size} most confused`];
  const size = innerWidth < 900 ? sizes[0] : sizes.at(-1);
  show(size);
  return [el(".controls", sizes.length > 1 && choice("Labels", sizes.map(named), size, show), readout), grid];
}

function matrixGrid(labels, pairs, width, readout, pick) {
  const places = new Map(labels.map((label, at) => [label, at]));
  const cells = new Map();
  const totals = labels.map(() => 0);
  for (const { reference, answer, rows } of pairs.filter((pair) => places.has(pair.reference))) {
    const [row, column] = [places.get(reference), places.get(answer) ?? labels.length];
    const key = `${row} ${column}`;
    cells.set(key, { row, column, rows: rows + (cells.get(key)?.rows ?? 0) });
    totals[row] += rows;
  }
  const answers = [...cells.values()].some((cell) => cell.column === labels.length)
    ? [...labels, ELSEWHERE]
    : labels;
  const name = (label) => (label === ELSEWHERE ? "(any other)" : label);
  const longest = Math.max(...answers.map((label) => name(label).length));
  const margin = Math.min(longest * 6.5 + 14, width < 600 ? 110 : 185);
  const side = Math.max(Math.min(Math.floor((width - margin) / answers.length), 44), 15);
  const worst = Math.max(1, ...[...cells.values()].map((cell) => (cell.row === cell.column ? 0 : cell.rows)));

  const rowHeads = labels.map((label) =>
    el("button", { title: label, onclick: () => pick(`label ${label}`, label, () => true) }, label),
  );
  const columnHeads = answers.map((label) => el("span", { title: name(label) }, name(label)));
  const drawCell = ({ row, column, rows }) => {
    const title = `${labels[row]} → ${name(answers[column])}`;
    const told = `${title}: ${count(rows)} of ${counted(totals[row], "row")}`;
    const strength = row === column ? rows / totals[row] : Math.sqrt(rows / worst);
    const isAnswer = (label) =>
      answers[column] === ELSEWHERE ? !places.has(label) : label === answers[column];
    const light = (on) => () => {
      [rowHeads[row], columnHeads[column]].forEach((head) => head.classList.toggle("lit", on));
      if (on) readout.textContent = told;
    };
    const options = {
      title: told,
      "aria-label": told,
      style: { top: `${row * side}px`, left: `${column * side}px`, "--strength": `${15 + 85 * strength}%` },
      onclick: () => pick(title, labels[row], isAnswer),
      ...{
        onmouseenter: light(true),
        onfocus: light(true),
        onmouseleave: light(false),
        onblur: light(false),
      },
    };
    const fits = String(rows).length * 6 < side;
    return el(
      `button.${row === column ? "hit" : "miss"}.${strength > 0.6 ? "strong" : ""}`,
      options,
      fits && rows,
    );
  };
  const ordered = [...cells.values()].sort((a, b) => a.row - b.row || a.column - b.column);
  return el(
    `.matrix.${side > 24 ? "roomy" : ""}.${margin + side * answers.length > width ? "wide" : ""}`,
    { style: { "--side": `${side}px`, "--margin": `${margin}px` } },
    el(".corner", el("span", "answer →"), el("span", "reference ↓")),
    el(".columns", columnHeads),
    el(".rows", rowHeads),
    el(".cells", ordered.map(drawCell)),
  );
}
