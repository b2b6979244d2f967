// A line chart that tells its values when it is pointed at.

/** Round values that cover `low` to `high` in about `count` steps, none smaller than `least`. */
function ticks(low, high, count, least = 0) {
  const rough = (high - low || 1) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, [1, 2, 5, 10].find((factor) => factor * power >= rough * (1 - 1e-9)) * power);
  const first = Math.floor(low / step + 1e-9);
  const last = Math.max(first + 1, Math.ceil(high / step - 1e-9));
  return Array.from({ length: last - first + 1 }, (_, at) => +((first + at) * step).toPrecision(6));
}

/**
 * An SVG chart. A line has a `colour` and `points` of [x, y], and may be `dashed` or have a `band` of [x, low, high].
 * `describe(x)` gives the tooltip. The axes reach 0, and also the values in `xCovers` and `yCovers`.
 */
function plot(lines, { name, xLabel, format = number, describe, height = 150, xCovers = [], yCovers = [] }) {
  const all = lines.flatMap((line) => [...line.points, ...(line.band ?? [])]);
  const stops = distinct(all.map(([at]) => at)).sort((a, b) => a - b);
  const heights = [0, ...yCovers, ...all.flatMap((point) => point.slice(1))];
  const right = highest([1, ...xCovers, ...stops]);
  const ys = ticks(lowest(heights), highest(heights), height / 36);
  const x = (value) => 42 + (246 * value) / right;
  const y = (value) => height - 32 - ((height - 40) * (value - ys[0])) / (ys.at(-1) - ys[0]);
  const path = (points) => points.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" ");

  const axes = [
    ys.map((at) => [
      make("line", { x1: x(0), x2: x(right), y1: y(at), y2: y(at) }),
      make("text", { x: x(0) - 5, y: y(at) + 4, "text-anchor": "end" }, format(at)),
    ]),
    ticks(0, right, 6, 1)
      .filter((at) => at <= right)
      .map((at) => make("text", { x: x(at), y: height - 18, "text-anchor": "middle" }, at)),
    make("text", { x: x(right / 2), y: height - 4, "text-anchor": "middle" }, xLabel),
  ];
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
  const cursor = make("line", { class: "cursor", y1: y(ys[0]), y2: y(ys.at(-1)), visibility: "hidden" });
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
  svg.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const gaps = positions.map((position) => Math.abs(position - x));
    moveTo(gaps.indexOf(lowest(gaps)), event);
  });
  svg.addEventListener("keydown", ({ key }) => {
    const { right, top } = svg.getBoundingClientRect();
    const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (move) moveTo(current + move, { clientX: right, clientY: top });
  });
  for (const leaving of ["pointerleave", "blur"]) {
    svg.addEventListener(leaving, () => {
      cursor.setAttribute("visibility", "hidden");
      hideTip();
    });
  }
}
