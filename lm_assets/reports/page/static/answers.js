// An evaluation's answers, side by side, with a search and filters.

/**
 * `ours` is the place of the column that the filters judge.
 * Returns its `box`, and `narrow(title, keeps)`, which shows only the cards that a function keeps.
 */
function answerBrowser(entry, columns, ours, higherIsBetter) {
  const { cards } = entry.sheet;
  const others = [...columns.keys()].filter(
    (at) => at !== ours && columns[at].scoring === columns[ours].scoring,
  );
  const state = {
    search: "",
    show: "all",
    label: null,
    narrowed: null,
    order: "file",
    against: others.find((at) => columns[at].model != null) ?? columns[ours].base,
  };

  const merit = (answer) => {
    const value = answer?.score ?? answer?.right;
    return value == null ? null : higherIsBetter ? +value : -value;
  };
  const gain = (card) => {
    const [now, before] = [ours, state.against].map((at) => merit(card.answers[at]));
    return now == null || before == null ? 0 : now - before;
  };
  const any = (has) => cards.some((card) => card.answers[ours] && has(card.answers[ours]));
  const filters = {
    all: () => true,
    ...(any((answer) => answer.right != null) && { wrong: (card) => card.answers[ours]?.right === false }),
    worse: (card) => gain(card) < 0,
    better: (card) => gain(card) > 0,
    ...(any((answer) => answer.cut_off) && { "cut off": (card) => card.answers[ours]?.cut_off }),
  };
  const confidence = (card) => card.answers[ours]?.confidence ?? 0;
  const orders = {
    file: null,
    "worst first": (card) => merit(card.answers[ours]) ?? Number.MAX_VALUE,
    "largest change": (card) => -Math.abs(gain(card)),
    ...(any((answer) => answer.confidence != null) && {
      "most confident": (card) => -confidence(card),
      "least confident": confidence,
    }),
  };
  const labels = [...new Set(cards.map((card) => card.label))].filter((label) => label != null).sort();

  const [menus, tabs, list] = [el(".controls"), el(".controls"), el("div")];
  const oninput = (event) => update({ search: event.target.value.trim().toLowerCase() });
  const search = el("input", { type: "search", placeholder: "Search questions and answers", oninput });
  search.setAttribute("aria-label", "Search");

  function update(changes) {
    Object.assign(state, changes);
    const matching = cards.filter(
      (card) =>
        (state.label == null || card.label === state.label) &&
        (!state.narrowed || state.narrowed.keeps(card)) &&
        (!state.search || (card.searched ??= cardText(card)).includes(state.search)),
    );
    const tab = ([name, keeps]) => {
      const onclick = () => {
        update({ show: name });
        tabs.querySelector("[aria-pressed=true]").focus();
      };
      const options = { "aria-pressed": String(name === state.show), onclick };
      return el("button", options, `${capital(name)} `, el("small", count(matching.filter(keeps).length)));
    };
    const clear = { title: "Remove this filter", onclick: () => update({ narrowed: null }) };
    fill(
      tabs,
      el(".tabs", Object.entries(filters).map(tab)),
      state.narrowed && el("button.chip", clear, `${state.narrowed.title} ✕`),
    );
    const [shown, key] = [matching.filter(filters[state.show]), orders[state.order]];
    if (key) shown.sort((a, b) => key(a) - key(b));
    const score = any((answer) => answer.text == null && answer.figures) ? "margin" : entry.score;
    fill(list, cardList(shown, columns, { search: state.search, score }));
  }

  function drawMenus() {
    const menu = (name, key, options) =>
      options.length > 1 && choice(name, options, state[key], (value) => update({ [key]: value }));
    fill(
      menus,
      search,
      menu("Label", "label", [[null, "any"], ...labels.map((label) => [label, label])]),
      menu(
        "Against",
        "against",
        others.map((at) => [at, columns[at].name]),
      ),
      menu(
        "Order",
        "order",
        Object.keys(orders).map((order) => [order, order]),
      ),
    );
  }

  function narrow(title, keeps) {
    search.value = "";
    update({ narrowed: { title, keeps }, search: "", show: "all", label: null });
    drawMenus();
    box.scrollIntoView();
  }

  drawMenus();
  update({});
  const other = others.length > 1 ? "the model under “Against”" : "its base";
  const note = `The filters judge ${columns[ours].name}. Worse and better compare it with ${other}.`;
  const box = panel("Answers", note, menus, tabs, list);
  box.classList.add("answers");
  return { box, narrow };
}
