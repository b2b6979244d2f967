// What was predicted along each episode of a group, in one chart. A step is a stroke from before it to after it.

/** The distance from a point to the line between two others. */
function distanceToStroke(point, from, to) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const share = Math.max(0, Math.min(1, ((point.x - from.x) * dx + (point.y - from.y) * dy) / (dx * dx + dy * dy)));
  return Math.hypot(from.x + share * dx - point.x, from.y + share * dy - point.y);
}

/** The chart of a group's predictions, or nothing if it has none. */
function valueChart(group) {
  const { name, before, after } = predictionOf(group) ?? {};
  if (!name) return null;
  const steps = stepsOf(group).filter((step) => known(step[before]));
  const ends = (step) => [step[before], after(step) ?? step[before]];
  const size = { width: Math.min(byId("group").clientWidth, 800), height: 190 }; // so that text is never scaled
  const { x, y, axes } = frameFor(
    group.episodes.map((each) => each.steps.length),
    steps.flatMap(ends),
    size,
    "step",
  );
  const strokes = steps.map((step) => {
    const [from, to] = ends(step).map((value, after) => ({ x: x(step.index + after), y: y(value) }));
    const next = step.episode.steps[step.index + 1]?.[before];
    const attributes = { "data-stroke": step.id, class: succeeded(step.episode) ? "won" : "lost" };
    const d = `M${from.x},${from.y} L${to.x},${to.y}${known(next) ? ` V${y(next)}` : ""}`;
    return { step, from, to, node: make("path", { ...attributes, d }) };
  });

  let current = strokes[0];
  const pointTo = (stroke, beside) => {
    current = stroke;
    for (const { step, node } of strokes) {
      node.classList.toggle("followed", step.episode === stroke.step.episode);
      node.classList.toggle("pointed", step === stroke.step);
    }
    const { step } = stroke;
    const change = `${name}: ${[step[before], after(step)]
      .filter(known)
      .map((value) => number(value))
      .join(" → ")}`;
    showTip(
      beside,
      make("b", {}, stepName(step)),
      [excerpt(step.action), change, step.sentence].map((text) => make("p", {}, text)),
    );
  };
  const nearest = (event) => {
    const point = pointIn(svg, event);
    const gaps = strokes.map(({ from, to }) => distanceToStroke(point, from, to));
    return strokes[gaps.indexOf(lowest(gaps))];
  };
  const keydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
    if (!known(move)) return;
    event.preventDefault();
    if (!move) return goToStep(current.step);
    const along = ["ArrowLeft", "ArrowRight"].includes(event.key);
    const line = strokes.filter(({ step }) => along || step.index === current.step.index);
    pointTo(line[line.indexOf(current) + move] ?? current, cornerOf(svg));
  };
  const title = `The ${name} along each episode`;
  const svg = make(
    "svg",
    {
      class: "plot",
      viewBox: `0 0 ${size.width} ${size.height}`,
      role: "application",
      "aria-label": `${title}. The arrow keys choose a step, and Enter opens it.`,
      tabindex: 0,
      pointermove: (event) => pointTo(nearest(event), event),
      click: (event) => goToStep(nearest(event).step),
      focus: () => svg.matches(":focus-visible") && pointTo(current, cornerOf(svg)),
      keydown,
      pointerleave: hideTip,
      blur: hideTip,
    },
    axes,
    strokes.map((stroke) => stroke.node),
  );
  const colours = group.hasSuccess ? " Successes are green, and the others dashed." : "";
  const key = make("span", { class: "quiet" }, `${colours} Click a step to open it.`);
  return make("figure", { id: "values" }, make("figcaption", {}, `${title}.`, key), svg);
}
