// A line chart that tells its values under the pointer, a finger or the arrow keys.

/** Round values that cover `low` to `high` in about `count` steps, none smaller than `least`. */
function ticks(low, high, count, least = 0) {
  const rough = (high - low || 1) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, [1, 2, 5, 10].find((factor) => factor * power >= rough * (1 - 1e-9)) * power);
  const first = Math.floor(low / step + 1e-9);
  const last = Math.max(first + 1, Math.ceil(high / step - 1e-9));
  return Array.from({ length: last - first + 1 }, (_, at) => +((first + at) * step).toPrecision(6));
}

/** The scales and the axes of a chart that reaches 0 and all these values. */
function frameFor(xs, heights, { width, height }, xLabel, format = number) {
  const right = highest([1, ...xs]);
  const ys = ticks(lowest([0, ...heights]), highest([0, ...heights]), height / 36);
  const left = Math.max(42, 6 + 7 * highest(ys.map((at) => format(at).length)));
  const x = (value) => left + ((width - left - 12) * value) / right;
  const y = (value) => height - 32 - ((height - 40) * (value - ys[0])) / (ys.at(-1) - ys[0]);
  const axes = [
    ys.map((at) => [
      make("line", { x1: x(0), x2: x(right), y1: y(at), y2: y(at) }),
      make("text", { x: x(0) - 5, y: y(at) + 4, "text-anchor": "end" }, format(at)),
    ]),
    ticks(0, right, width / 50, 1)
      .filter((at) => at <= right)
      .map((at) => make("text", { x: x(at), y: height - 18, "text-anchor": "middle" }, at)),
    make("text", { x: x(right / 2), y: height - 4, "text-anchor": "middle" }, xLabel),
  ];
  return { x, y, axes };
}

/**
 * An SVG chart. A line has a `colour` and `points` of [x, y], and may be `dashed` or have a `band` of [x, low, high].
 * `describe(x)` gives the tooltip.
 */
function plot(lines, { name, xLabel, format, describe }) {
  const height = 150;
  const all = lines.flatMap((line) => [...line.points, ...(line.band ?? [])]);
  const stops = distinct(all.map(([at]) => at)).sort((a, b) => a - b);
  const heights = all.flatMap((point) => point.slice(1));
  const { x, y, axes } = frameFor(stops, heights, { width: 300, height }, xLabel, format);
  const path = (points) => points.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" ");
  const bands = lines
    .filter((line) => line.band)
    .map(({ band, colour }) => {
      const edge = [...band, ...band.map(([at, , high]) => [at, high]).reverse()];
      return make("polygon", { points: path(edge), style: `fill: ${colour}` });
    });
  const curves = lines.map(({ points, colour, dashed }) => [
    make("polyline", { points: path(points), class: dashed ? "dashed" : "solid", style: `stroke: ${colour}` }),
    !dashed &&
      points.length <= 12 &&
      points.map(([a, b]) => make("circle", { cx: x(a), cy: y(b), r: 2.4, style: `fill: ${colour}` })),
  ]);
  const cursor = make("line", { class: "cursor", y1: 8, y2: height - 32, visibility: "hidden" });
  const frame = { class: "plot", viewBox: `0 0 300 ${height}`, role: "img", "aria-label": name, tabindex: 0 };
  const svg = make("svg", frame, axes, bands, curves, cursor);
  followPointer(svg, cursor, stops.map(x), (place) => describe(stops[place]));
  return svg;
}

/** Have the pointer and the arrow keys move a chart's cursor among `positions`, with a tooltip for each. */
function followPointer(svg, cursor, positions, describe) {
  let current = positions.length - 1;
  const moveTo = (place, beside) => {
    current = Math.max(0, Math.min(place, positions.length - 1));
    cursor.setAttribute("transform", `translate(${positions[current]})`);
    cursor.setAttribute("visibility", "visible");
    showTip(beside, describe(current));
  };
  const point = (event) => {
    const { x } = pointIn(svg, event);
    const gaps = positions.map((position) => Math.abs(position - x));
    moveTo(gaps.indexOf(lowest(gaps)), event);
  };
  const leave = ({ pointerType }) => {
    if (pointerType === "touch") return; // a finger leaves as soon as it is lifted
    cursor.setAttribute("visibility", "hidden");
    hideTip();
  };
  svg.addEventListener("pointermove", point);
  svg.addEventListener("click", point);
  svg.addEventListener("keydown", ({ key }) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (move) moveTo(current + move, cornerOf(svg));
  });
  svg.addEventListener("pointerleave", leave);
  svg.addEventListener("blur", leave);
}
