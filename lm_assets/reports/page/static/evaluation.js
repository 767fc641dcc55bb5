// One entry of `evaluation`: every model's score, and then one model's figures and answers.

const CONFUSIONS = 50;

function evaluationSection(entry, report, paintOf) {
  const { results } = entry;
  const details = el(".stack");
  const show = (result) => fill(details, modelDetails(entry, result, paintOf));
  const opening = results.find((result) => result.model === report.focus) ?? results[0];
  show(opening);
  const facts = [
    counted(opening.examples, "example"),
    `${opening.higher_is_better ? "higher" : "lower"} ${entry.score} is better`,
    opening.training_rows && "these are training rows",
  ];
  const toAnswers = () => details.lastChild.scrollIntoView();
  const models = results.map((result) => [result, result.model]);
  return [
    el(
      "p.note",
      facts.filter(Boolean).join(" · "),
      entry.sheet && [" · ", link("go to the answers", toAnswers)],
    ),
    el(".pair", scorePanel(entry, paintOf), differencePanel(entry, report.models[0].name, paintOf)),
    results.length > 1 && el(".controls", choice("Model", models, opening, show)),
    details,
  ];
}

function scorePanel({ results, score }, paintOf) {
  const oneBase = new Set(results.map((result) => figure(result.scores[0].base.value))).size === 1;
  const rows = results.flatMap(({ model, scores: [first] }, at) => [
    ...(oneBase && at
      ? []
      : [{ name: oneBase ? "base" : `base of ${model}`, paint: BASE_COLOUR, score: first.base }]),
    { name: model, paint: paintOf(model), score: first.trained },
  ]);
  return panel(capital(score), "With 95% intervals over the examples.", intervalChart(rows, false));
}

function differencePanel({ results }, firstModel, paintOf) {
  const row = (model, other, score) => {
    const chance = score?.low != null && score.low <= 0 && score.high >= 0;
    const paired = score?.examples && `on ${counted(score.examples, "row")}`;
    const remark = [paired, chance && "may be chance"].filter(Boolean).join(", ");
    return score && { name: `${model} − ${other}`, paint: paintOf(model), score, remark };
  };
  const between = results.map((result) => row(result.model, firstModel, result.difference)).filter(Boolean);
  const fromBase = results
    .map((result) => row(result.model, "base", result.scores[0].change))
    .filter(Boolean);
  const rows = between.length > 3 ? between : [...between, ...fromBase];
  const note = "Paired by row. An interval that crosses the line at zero shows no clear change.";
  return rows.length > 0 && panel("Differences", note, intervalChart(rows, true));
}

function modelDetails(entry, result, paintOf) {
  const columns = (entry.sheet?.columns ?? []).map((column) => ({
    ...column,
    paint: column.model == null ? BASE_COLOUR : paintOf(column.model),
  }));
  const ours = columns.findIndex((column) => column.model === result.model);
  const browser = ours >= 0 && answerBrowser(entry, columns, ours, result.higher_is_better);
  const filter = (text, title, keeps) => (browser ? link(text, () => browser.narrow(title, keeps)) : text);
  const lacking = `This report lacks the answers of ${result.model}. \`lm-assets report ${result.model}\` has them.`;
  return [
    scoreTable(result),
    result.fields.length > 0 && fieldTable(result, ours, filter),
    result.labels.length > 0 && labelPanels(entry, result, ours, browser, filter, paintOf(result.model)),
    browser ? browser.box : entry.sheet && el("p.notice", prose(lacking)),
  ];
}

const SIDE_COLUMNS = [
  { title: "Base", number: true, cell: (score) => withInterval(score.base) },
  {
    title: "Trained",
    number: true,
    cell: (score) => withInterval(score.trained),
    key: (score) => score.trained.value,
  },
  { title: "Change", number: true, cell: (score) => withInterval(score.change, signed) },
];

function scoreTable({ model, scores, counts, endings, cut_off: cutOff }) {
  const remarks = Object.entries(counts ?? {}).map(
    ([name, rows]) => `${name.replaceAll("_", " ")}: ${count(rows)}`,
  );
  for (const ending of new Set(Object.values(endings ?? {}).flatMap(Object.keys))) {
    const [trained, base] = [endings.trained, endings.base].map((side) => count(side[ending] ?? 0));
    remarks.push(`${ending.replaceAll("_", " ")}: ${trained}, and ${base} of the base's`);
  }
  if (!endings && (cutOff?.base || cutOff?.trained)) {
    remarks.push(`answers cut off: ${count(cutOff.trained)}, and ${count(cutOff.base)} of the base's`);
  }
  const columns = [{ title: "Score", cell: (score) => score.name }, ...SIDE_COLUMNS];
  return panel(`Scores of ${model}`, capital(remarks.join(" · ")) || null, table(columns, scores));
}

function fieldTable({ fields }, ours, filter) {
  const missed = ({ name, field }) =>
    filter(field, `${field} is wrong`, (card) => card.answers[ours]?.missed?.includes(name));
  const columns = [
    { title: "Field", cell: missed, key: (row) => row.field },
    ...SIDE_COLUMNS,
    numberColumn("Rows that fill it", (row) => row.filled, count),
    numberColumn("Right, of those", (row) => row.accuracy),
  ];
  return panel("Fields", "Click a field to read the answers that get it wrong.", table(columns, fields));
}

function labelPanels(entry, result, ours, browser, filter, paint) {
  const having = (reference, isAnswer) => (card) =>
    card.label === reference && card.answers[ours] && isAnswer(card.answers[ours].label);
  const pairs = browser ? labelPairs(entry.sheet.cards, ours) : result.confusions;
  const pick = (title, reference, isAnswer) => browser.narrow(title, having(reference, isAnswer));
  const confusion = ({ reference, answer }) => {
    const title = `${reference} → ${answer || "(empty)"}`;
    return filter(
      title,
      title,
      having(reference, (label) => label === answer),
    );
  };
  const mistakes = pairs.filter((pair) => pair.reference !== pair.answer).slice(0, CONFUSIONS);
  const mistakeColumns = [
    { title: "Reference → answer", cell: confusion },
    numberColumn("Rows", (pair) => pair.rows, count),
  ];
  const named = ({ label }) =>
    filter(
      label,
      `label ${label}`,
      having(label, () => true),
    );
  const labelColumns = [
    { title: "Label", cell: named, key: (row) => row.label },
    ...["F1", "Precision", "Recall"].map((title) => numberColumn(title, (row) => row[title.toLowerCase()])),
    numberColumn("Rows", (row) => row.support, count),
  ];
  const calibration = "Accuracy by confidence. On the dashed line they agree. Larger dots have more rows.";
  return [
    browser && panel("Confusion matrix", null, confusionMatrix(pairs, pick)),
    el(
      ".trio",
      panel(
        "Labels",
        "The lowest F1 first.",
        table(
          labelColumns,
          [...result.labels].sort((a, b) => a.f1 - b.f1),
        ),
      ),
      mistakes.length > 0 && panel("Confusions", "The commonest first.", table(mistakeColumns, mistakes)),
      result.reliability && panel("Calibration", calibration, calibrationChart(result.reliability, paint)),
    ),
  ];
}
