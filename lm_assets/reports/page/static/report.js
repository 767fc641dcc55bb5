// The page: its sections, in order.

function drawReport(report) {
  const { models } = report;
  Object.assign(thumbnails, report.thumbnails);
  const paintOf = (name) => colour(models.findIndex((model) => model.name === name));
  const focus = models.find((model) => model.name === report.focus);
  const sections = [
    [models.length > 1 ? "Models" : "Model", overview(report, focus, paintOf)],
    ["Curves", curveSection(models, paintOf)],
    ...report.evaluations.map((entry) => [
      `Evaluation: ${entry.name}`,
      evaluationSection(entry, report, paintOf),
    ]),
    ["A held-out prompt", !report.evaluations.length && focus.held_out && heldOut(focus, paintOf)],
    ["Suspects", suspectSection(report.suspects, focus.name, paintOf)],
  ].filter(([, content]) => content);
  const written = `Written ${day(report.written)}. It quotes your data, so share it as you would share that.`;
  document.body.append(
    el("header.top", el("p.note", "lm_assets report"), el("h1", report.title), el("p.note", written)),
    el(
      "nav",
      sections.map(([title], at) => el("a", { href: `#section-${at}` }, title)),
    ),
    el(
      "main",
      sections.map(([title, content], at) =>
        el("section.stack", { id: `section-${at}` }, el("h2", title), content),
      ),
    ),
  );
}

const day = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

function overview(report, focus, paintOf) {
  const several = report.models.length > 1;
  const unscored = report.models
    .filter((model) => !model.evaluated && !model.outcome)
    .map((model) => model.name);
  const advice = `No evaluation is stored for ${unscored.join(", ")}. Run \`lm-assets build evaluation\`.`;
  const about = [
    focus.name,
    focus.outcome,
    focus.asset,
    focus.fingerprint.slice(0, 12),
    `built ${day(focus.created)}`,
  ];
  const settings = [
    { title: "Key", cell: ([key]) => key },
    { title: "Value", cell: ([, value]) => (typeof value === "string" ? value : JSON.stringify(value)) },
  ];
  return [
    [...report.notes, ...(unscored.length ? [advice] : [])].map((note) => el("p.notice", prose(note))),
    el("p.note", swatch(paintOf(focus.name)), about.filter(Boolean).join(" · ")),
    el(".tiles", tiles(report, focus)),
    several && comparison(report, paintOf),
    el("details.panel", el("summary", `Training settings of ${focus.name}`), table(settings, focus.settings)),
  ];
}

function tiles(report, { name, metrics }) {
  const tile = (title, value, note) =>
    el(".tile", el("span", title), el("b", value), note && el("small", note));
  const scored = report.evaluations.flatMap((entry) =>
    entry.results
      .filter((result) => result.model === name)
      .map(({ scores: [first] }) => [`${entry.name} ${first.name}`, first.trained.value, first.base.value]),
  );
  const validated = ["reward", "accuracy", "loss"]
    .map((key) => [`validation ${key}`, metrics[`val_${key}`], metrics[`base_val_${key}`]])
    .filter(([title, value]) => value !== undefined && !scored.some(([other]) => other === title));
  const trained = "train_reward" in metrics ? "reward" : "loss";
  return [
    [...scored, ...validated].map(([title, value, base]) =>
      tile(title, figure(value), base != null && `base ${figure(base)}`),
    ),
    tile(`training ${trained}`, figure(metrics[`train_${trained}`])),
    tile("steps", count(metrics.steps), `${count(metrics.tokens)} tokens`),
    tile("tokens a second", count(metrics.tokens_per_second), `in ${metrics.peak_memory_gb?.toFixed(1)} GB`),
  ];
}

function comparison({ models, table: [header, ...cells], varied }, paintOf) {
  const rows = models.map((model, at) => ({ ...model, cells: cells[at] }));
  const name = {
    title: "Model",
    key: (row) => row.name,
    cell: (row) =>
      el("span.model", swatch(paintOf(row.name)), row.name, row.outcome && el("small", row.outcome)),
  };
  const settings = varied.map((key) => ({ title: key, cell: (row) => row.cells[header.indexOf(key)] }));
  const figures = header
    .slice(1)
    .filter((key) => !varied.includes(key))
    .map((key) =>
      numberColumn(
        key.replaceAll("_", " "),
        (row) => row.metrics[key],
        /^(steps|tokens)/.test(key) ? count : figure,
      ),
    );
  const edits = models.flatMap((model) => model.data_changes.map((change) => ({ ...model, change })));
  return [
    panel(
      "Settings that differ",
      !varied.length && "None.",
      varied.length > 0 && table([name, ...settings], rows),
    ),
    edits.length > 0 &&
      panel(
        "Data that differs",
        `From ${models[0].name}.`,
        table([name, { title: "Change", cell: (row) => row.change }], edits),
      ),
    panel("Figures", null, table([name, ...figures], rows)),
  ];
}

function curveSection(models, paintOf) {
  const charts = new Map();
  for (const { name, curves } of models) {
    for (const [title, points] of curves) {
      charts.set(title, [...(charts.get(title) ?? []), { name, paint: paintOf(name), points }]);
    }
  }
  const hidden = new Set();
  const box = el(".pair");
  const draw = () => {
    const drawn = [...charts].map(([title, series]) => {
      const note = series.some(({ points }) => points.length >= SMOOTHED_FROM) && el("small", " smoothed");
      return panel(
        [capital(title), note],
        null,
        curveChart(
          title,
          series.filter(({ name }) => !hidden.has(name)),
        ),
      );
    });
    fill(box, drawn);
  };
  const toggle = ({ name }) => {
    const onclick = (event) => {
      if (!hidden.delete(name)) hidden.add(name);
      event.currentTarget.setAttribute("aria-pressed", !hidden.has(name));
      draw();
    };
    return el(
      "button",
      { "aria-pressed": "true", title: "Show or hide", onclick },
      swatch(paintOf(name)),
      name,
    );
  };
  draw();
  return [models.length > 1 && el(".legend", models.map(toggle)), box];
}

function heldOut({ name, held_out: card }, paintOf) {
  return el(
    ".panel",
    drawCard(card, [
      { name: "base", paint: BASE_COLOUR },
      { name, paint: paintOf(name) },
    ]),
  );
}

function suspectSection({ cards, note }, name, paintOf) {
  const about = "By their loss in training. Mend a row that is wrong, or list its id under `data.leave_out`.";
  const list = cards.length > 0 && cardList(cards, [{ name, paint: paintOf(name) }]);
  return [
    note && el("p.note", prose(note)),
    list && panel(`The training rows of ${name} likeliest to be wrong`, about, list),
  ];
}

drawReport(JSON.parse(document.getElementById("content").textContent));
