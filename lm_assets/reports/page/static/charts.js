// Curves, intervals and the calibration plot.

const COLOURS = 8;
const BASE_COLOUR = "var(--muted)";
const colour = (place) => `var(--series-${place % COLOURS})`;
const swatch = (paint) => el("i.swatch", { style: { background: paint } });

function extent(values) {
  const known = values.filter((value) => value != null);
  const low = known.reduce((a, b) => Math.min(a, b), known[0] ?? 0);
  const high = known.reduce((a, b) => Math.max(a, b), known[0] ?? 1);
  const margin = (high - low) * 0.05 || Math.abs(high) * 0.05 || 0.5;
  return [low - margin, high + margin];
}

function ticks([low, high], wanted, least = 0) {
  const rough = (high - low) / wanted;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(unit * [1, 2, 5, 10].find((multiple) => unit * multiple >= rough), least);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, at) => Number(((first + at) * step).toPrecision(10)));
}

/** The range is of exponents. */
function logTicks([low, high]) {
  const multiples = high - low > 3 ? [1] : [1, 2, 5];
  const powers = ticks([Math.floor(low), high], 6, 1);
  const values = powers.flatMap((power) => multiples.map((multiple) => multiple * 10 ** power));
  return values.filter((value) => value >= 10 ** low && value <= 10 ** high);
}

const scale =
  ([low, high], from, to) =>
  (value) =>
    from + ((value - low) / (high - low)) * (to - from);

/** `draw` gets the two scales, and returns the marks. */
function plot({ title, xTitle, xRange, yRange, wholeX, logY, height = 240 }, draw) {
  const box = responsive(".plot", (width) => {
    const x = scale(xRange, 46, width - 14);
    const linear = scale(yRange, height - 38, 8);
    const y = logY ? (value) => linear(Math.log10(value)) : linear;
    const text = (anchor, at, value) => el("svg:text", { ...at, "text-anchor": anchor }, value);
    const tick = (value) => value.toLocaleString("en", { maximumSignificantDigits: 6 });
    return el(
      "svg:svg",
      { width, height, role: "img", "aria-label": title },
      (logY ? logTicks(yRange) : ticks(yRange, 6)).map((value) => [
        el("svg:line.grid", { x1: 46, x2: width - 14, y1: y(value), y2: y(value) }),
        text("end", { x: 40, y: y(value) + 4 }, tick(value)),
      ]),
      ticks(xRange, width / 60, wholeX ? 1 : 0).map((at) =>
        text("middle", { x: x(at), y: height - 21 }, tick(at)),
      ),
      text("middle", { x: (width + 32) / 2, y: height - 4 }, xTitle),
      draw(x, y),
    );
  });
  box.style.height = `${height}px`;
  return box;
}

function path(points, x, y) {
  const move = ([step, value], at) => `${points[at - 1]?.[1] == null ? "M" : "L"}${x(step)},${y(value)}`;
  return points.map((point, at) => (point[1] == null ? "" : move(point, at))).join("");
}

/** A centred mean, over fewer points near the ends so that it does not lag there. */
function smoothed(points) {
  return points.map(([step, value], at) => {
    const reach = Math.min(Math.ceil(points.length / 40), at, Math.max(points.length - 1 - at, 3));
    const near = points.slice(at - reach, at + reach + 1).filter((point) => point[1] != null);
    return [step, value == null ? null : near.reduce((sum, point) => sum + point[1], 0) / near.length];
  });
}

const SMOOTHED_FROM = 60;

/** Each of `series` has a `name`, a `paint` and `points`. */
function curveChart(title, series) {
  const all = series.flatMap((one) => one.points);
  const xRange = [0, all.reduce((last, [step]) => Math.max(last, step), 1)];
  const values = all.map(([, value]) => value).filter((value) => value != null);
  // A loss that falls tenfold would leave its end, where models differ, flat against the axis.
  const least = values.reduce((a, b) => Math.min(a, b), Infinity);
  const logY = title.endsWith("loss") && least > 0 && values.some((value) => value > 10 * least);
  const yRange = extent(logY ? values.map(Math.log10) : values);
  return plot(
    { title, xTitle: logY ? "step (loss on a log scale)" : "step", xRange, yRange, wholeX: true, logY },
    (x, y) =>
      series.map(({ name, paint, points }) => {
        const noisy = points.length >= SMOOTHED_FROM;
        const dot = ([step, value]) =>
          el(
            "svg:circle",
            { cx: x(step), cy: y(value), r: 3 },
            el("svg:title", `${name}, step ${step}: ${figure(value)}`),
          );
        return el(
          "svg:g.series",
          { style: { color: paint } },
          el("svg:title", name),
          noisy && series.length <= 3 && el("svg:path.raw", { d: path(points, x, y) }),
          el(points.length > 2 ? "svg:path" : "svg:path.sparse", {
            d: path(noisy ? smoothed(points) : points, x, y),
          }),
          points.length <= 20 && points.filter(([, value]) => value != null).map(dot),
        );
      }),
  );
}

/** Each of `rows` has a `name`, a `paint` and a `score`. `changes` marks zero. */
function intervalChart(rows, changes) {
  const ends = rows.flatMap(({ score }) => [score.low, score.value, score.high]);
  const x = scale(extent(changes ? [...ends, 0] : ends), 0, 100);
  const at = (value) => ({ left: `${x(value)}%` });
  return el(
    ".intervals",
    rows.map(({ name, paint, score, remark }) => [
      el("span.name", name, remark && el("small", remark)),
      el(
        ".track",
        { style: { color: paint } },
        changes && el("i.zero", { style: at(0) }),
        score.low != null &&
          el("i.range", { style: { ...at(score.low), width: `${x(score.high) - x(score.low)}%` } }),
        score.value != null && el("i.point", { style: at(score.value) }),
      ),
      withInterval(score, changes ? signed : figure),
    ]),
  );
}

function calibrationChart(bins, paint) {
  const most = Math.max(...bins.map((bin) => bin.rows));
  const axes = {
    title: "Accuracy by confidence",
    xTitle: "confidence",
    xRange: [0, 1.02],
    yRange: [0, 1.05],
  };
  return plot({ ...axes, height: 330 }, (x, y) => [
    el("svg:line.ideal", { x1: x(0), y1: y(0), x2: x(1), y2: y(1) }),
    el(
      "svg:g.series.bins",
      { style: { color: paint } },
      bins.map(({ rows, confidence, accuracy }) =>
        el(
          "svg:circle",
          { cx: x(confidence), cy: y(accuracy), r: 3 + 10 * Math.sqrt(rows / most) },
          el(
            "svg:title",
            `${counted(rows, "row")}: confidence ${figure(confidence)}, accuracy ${figure(accuracy)}`,
          ),
        ),
      ),
    ),
  ]);
}
