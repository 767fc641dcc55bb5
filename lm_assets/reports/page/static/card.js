// Draws one row with its answers. `cards.py` says what a card holds.

const SHORT_TEXT = 700;
const IMAGES_SHOWN = 8;
const ENDINGS = {
  max_turns: "Still calling tools in its last turn",
  context_full: "The tools' results filled its context",
  crashed: "A tool crashed or hung",
  refused: "The chat template refused the conversation",
};
/** Data URLs, by the SHA-256 of their pictures. `drawReport` fills it. */
const thumbnails = {};

/** All that a search looks through, in lower case. */
function cardText(card) {
  const parts = (answer) => [...(answer.trajectory ?? []), ...(answer.passages ?? [])];
  const ofAnswers = card.answers.flatMap((answer) => (answer ? [answer, ...parts(answer)] : []));
  const texts = [...card.question, ...card.references, ...ofAnswers].map(({ text }) => text ?? "");
  return [`${card.source}, row ${card.row}`, ...texts].join("\n").toLowerCase();
}

/** `columns` has a `name` and a `paint` for each answer. `search` is marked, and `score` names the scores. */
function drawCard(card, columns, { search = "", score = "score" } = {}) {
  const passages = (list) => list.map((passage) => drawPassage(passage, search));
  const answers = card.answers.map((answer, at) => answer && drawAnswer(answer, columns[at], search, score));
  const isBrief = (reply) => (reply?.text ?? "").length <= 60 && !reply?.trajectory;
  const brief = [...card.references, ...card.answers].every(isBrief);
  const references = passages(card.references).map((reference) => el(".reply.reference", reference));
  return el(
    "article.card",
    card.source && el("header", el("span", `${card.source}, row ${card.row}`), drawFigures(card.figures)),
    card.images && drawImages(card.images),
    card.question.length > 0 && el(".question", passages(card.question)),
    el(brief ? ".replies.brief" : ".replies", references, answers),
  );
}

/** The page holds a limited number of thumbnails, and says how many of a row's it lacks. */
function drawImages(images) {
  const sources = images.slice(0, IMAGES_SHOWN).map((image) => thumbnails[image]);
  const drawn = sources.map((src, at) => src && el("img", { src, alt: `Image ${at + 1}` })).filter(Boolean);
  const missing = images.length - drawn.length;
  return el(".images", drawn, missing > 0 && el("span.note", `${counted(missing, "image")} not in this report`));
}

function drawAnswer(answer, column, search, score) {
  const verdict = answer.right == null ? "" : answer.right ? "right" : "wrong";
  const [good, bad] = score === "win_rate" ? ["✓ won", "✗ lost"] : ["✓ right", "✗ wrong"];
  const figures = [
    answer.score != null && [score, answer.score],
    answer.confidence != null && ["confidence", answer.confidence],
    ...(answer.figures ?? []),
  ];
  return el(
    `.reply.answer.${verdict}`,
    el(
      ".title",
      column.paint && swatch(column.paint),
      el("span.name", column.name),
      verdict && el("span.verdict", answer.right ? good : bad),
    ),
    answer.trajectory?.length > 0 && el(".trajectory", answer.trajectory.map((turn) => drawPassage(turn, search))),
    answer.text != null && drawText(answer.text, search),
    (answer.passages ?? []).map((passage) => drawPassage(passage, search)),
    answer.cut_off && el(".remark", "Cut off at its limit of tokens"),
    ENDINGS[answer.ending] && el(".remark", ENDINGS[answer.ending]),
    answer.missed && el(".remark", `Fails: ${answer.missed.join(", ")}`),
    drawFigures(figures.filter(Boolean)),
  );
}

function drawFigures(figures) {
  const written = (value) => (typeof value === "string" ? value : figure(value));
  const drawn = (figures ?? []).map(([name, value]) => el("span", `${name} `, el("b", written(value))));
  return drawn.length > 0 && el(".figures", drawn);
}

function drawPassage({ title, text, folded }, search) {
  if (!folded) return el(".passage", el(".title", title), drawText(text, search));
  const open = Boolean(search) && text.toLowerCase().includes(search);
  return el("details.passage", { open }, el("summary.title", title), drawText(text, search));
}

/** A long text shows its two ends, unless the search is found only between them. */
function drawText(text, search) {
  const box = el(".text", { dir: "auto" });
  if (!text.trim()) return fill(box, el("span.note", "(empty)"));
  const [start, end] = [text.slice(0, SHORT_TEXT / 2), text.slice(-SHORT_TEXT / 2)];
  const holds = (part) => part.toLowerCase().includes(search);
  const whole = () => fill(box, highlighted(text, search));
  if (text.length <= SHORT_TEXT * 1.2 || (holds(text) && !holds(start) && !holds(end))) return whole();
  const more = link(`… show ${count(text.length - SHORT_TEXT)} more characters …`, whole);
  return fill(box, highlighted(start, search), " ", more, " ", highlighted(end, search));
}

function highlighted(text, search) {
  if (!search) return /^\S{1,200}$/.test(text) ? breakable(text) : text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, at) => (at % 2 ? el("mark", part) : part));
}

const PAGE = 10;

/** Draws only one page of the cards. */
function cardList(cards, columns, options) {
  const box = el(".cards");
  const show = (start) => {
    const turn = (text, to) => {
      const onclick = () => {
        show(to);
        box.scrollIntoView();
      };
      return el("button", { disabled: to < 0 || to >= cards.length, onclick }, text);
    };
    const shown = cards.slice(start, start + PAGE);
    const place = `${count(start + 1)}–${count(start + shown.length)} of ${count(cards.length)}`;
    fill(
      box,
      shown.map((card) => drawCard(card, columns, options)),
      !cards.length && el("p.note", "No row matches."),
      cards.length > PAGE && el(".pager", turn("Previous", start - PAGE), place, turn("Next", start + PAGE)),
    );
  };
  show(0);
  return box;
}
