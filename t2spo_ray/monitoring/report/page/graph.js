// A group's graph of states. Its episodes are merged wherever they pass through one state.

const LABEL_CHARS = 18;
const ZOOM_STEP = 1.6;

/** The attributes that make a part of the graph lead to its step, or to a choice among its steps. */
function leadingTo(steps, label, describe) {
  const open = () => {
    if (steps.length === 1) return goToStep(steps[0]);
    hideTip();
    fill(byId("choices"), stepTable(label, steps));
    byId("choice").showModal();
  };
  return {
    role: "button",
    tabindex: 0,
    "aria-label": label,
    "data-opens": steps.map((step) => step.id).join(" "),
    click: open,
    keydown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), open()),
    pointermove: (event) => showTip(event, describe()),
    focus: ({ target }) => target.matches(":focus-visible") && showTip(cornerOf(target), describe()),
    pointerleave: hideTip,
    blur: hideTip,
  };
}

function box({ x, y, width, height }, attributes = {}) {
  return make("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 6, ...attributes });
}

/** One or two lines of text in the middle of a node. */
function label({ x, y }, first, second) {
  return [
    make("text", { class: "value", x, y: y + (second ? -2 : 4) }, first),
    second && make("text", { class: "second", x, y: y + 10 }, second),
  ];
}

function stateNode(node, prediction) {
  const { group, episode } = node.step;
  const steps = stepsFrom(group, node.state);
  const value = prediction ? meanOf(steps, prediction.before) : steps.length;
  const predicted = prediction && known(value) ? `, mean ${prediction.name} ${number(value)}` : "";
  const said = `${counted(steps.length, "step")} from this state${predicted}`;
  const describe = () => [
    make("b", {}, said),
    make("p", { class: "text" }, excerpt(steps[0]?.observation ?? group.texts[episode.end])),
  ];
  // No step leaves a state in which episodes were only cut off.
  const opened = steps.length ? steps : stepsOf(group).filter((step) => step.target === node.state);
  return make(
    "g",
    { class: "state", "data-state": node.state, ...leadingTo(opened, said, describe) },
    box(node),
    label(node, known(value) && Math.abs(value) < 1 ? number(+value.toFixed(3)) : number(value)),
  );
}

function endingNode(node) {
  const { ending, member } = node.step.episode;
  const describe = () => node.steps.map((step) => make("div", {}, episodeTitle(step.episode)));
  return make(
    "g",
    { class: `ending ${ending}`, ...leadingTo(node.steps, `Last steps: ${ENDINGS[ending]}`, describe) },
    box(node),
    label(node, ENDINGS[ending], node.steps[1] ? `${node.steps.length} members` : `member ${member}`),
  );
}

/** An action's label, with its line from the state before it and its arrow to the one after. */
function actionArrow(node, [into, onward], largest) {
  const { step, steps } = node;
  const size = meanOf(steps, "advantage");
  const width = 1.5 + (2 * Math.abs(size)) / (largest || 1);
  const said = `${counted(steps.length, "step")}${known(size) ? `, mean advantage ${signed(size)}` : ""}`;
  const describe = () => [make("b", {}, said), make("p", { class: "text reply" }, excerpt(step.action))];
  const members = steps.map((each) => each.episode.member).join(" ");
  const words = step.action.trim().replace(/\s+/g, " ") || "(no action)";
  const fitting = [...words.slice(0, 4 * LABEL_CHARS)];
  const perLine = /[\u2e80-\uffff]/.test(words) ? LABEL_CHARS / 2 : LABEL_CHARS; // such scripts are twice as wide
  const space = fitting.length > perLine ? fitting.lastIndexOf(" ", perLine) : -1;
  const rest = fitting.splice(space > 3 ? space : perLine);
  const second = rest.slice(0, perLine).join("").trim() + (rest.length > perLine ? "…" : "");
  return make(
    "g",
    {
      class: `edge ${signClass(size)}`,
      "data-members": members,
      ...leadingTo(steps, `${excerpt(words, 60)}: ${said}`, describe),
    },
    make("path", { d: into.path, "stroke-width": width }),
    make("path", { d: onward.path, "stroke-width": width, "marker-end": `url(#${signClass(size)})` }),
    box(node),
    label(node, fitting.join(""), second),
  );
}

/** The arrowhead for edges of one sign. */
function arrowhead(sign) {
  const size = { markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse" };
  const attributes = { id: sign, class: sign, viewBox: "0 0 8 8", refX: 8, refY: 4, orient: "auto", ...size };
  return make("marker", attributes, make("path", { d: "M0,0 8,4 0,8z" }));
}

function drawGraph(group, graph) {
  const { width, height } = layOut(graph);
  const largest = highest(stepsOf(group).map((step) => Math.abs(step.advantage ?? 0)));
  const prediction = predictionOf(group);
  const linksOf = Map.groupBy(graph.links, (link) => link.action);
  const draw = {
    state: (node) => stateNode(node, prediction),
    action: (node) => actionArrow(node, linksOf.get(node), largest),
    ending: endingNode,
  };
  return make(
    "svg",
    { viewBox: `0 0 ${width} ${height}` },
    make("defs", {}, ["gain", "loss", "level"].map(arrowhead)),
    linksOf.get(undefined)?.map((link) => make("path", { class: "cut", d: link.path })),
    graph.nodes.map((node) => draw[node.kind](node)),
  );
}

/** Multiply the graph's scale, from where it fits up to twice its own size. The point `at` of the canvas stays put. */
function zoom(canvas, factor, at = { x: canvas.clientWidth / 2, y: canvas.clientHeight / 2 }) {
  const svg = canvas.firstChild;
  const { width, height } = svg.viewBox.baseVal;
  const fitting = Math.min(1, (canvas.offsetWidth - 2) / width, (0.7 * innerHeight - 2) / height);
  const before = svg.getBoundingClientRect().width / width;
  const scale = Math.max(fitting, Math.min(2, before * factor));
  const [left, top] = [canvas.scrollLeft + at.x, canvas.scrollTop + at.y].map((place) => (place * scale) / before);
  Object.assign(svg.style, { width: `${scale * width}px`, height: `${scale * height}px` });
  canvas.scrollTo(left - at.x, top - at.y);
}

/** The graph of a group, with its key. It is laid out when it is first opened, and stays open from group to group. */
function graphSection(group) {
  const graph = graphOf(group);
  const wheel = (event) => {
    if (!event.ctrlKey) return; // which a pinch on a touchpad also sets
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect();
    zoom(canvas, 1.01 ** -Math.max(-30, Math.min(30, event.deltaY)), {
      x: event.clientX - left,
      y: event.clientY - top,
    });
  };
  const canvas = make("div", { class: "scroll", wheel });
  const factors = { "Zoom in": ZOOM_STEP, "Zoom out": 1 / ZOOM_STEP, Fit: 0 };
  const buttons = Object.entries(factors).map(([name, factor]) =>
    make("button", { type: "button", click: () => zoom(canvas, factor) }, name),
  );
  const content = predictionOf(group) ? `its mean ${predictionOf(group).name}` : "the number of steps that left it";
  const section = make(
    "details",
    { id: "graph", toggle: () => section.open && section.draw() },
    make("summary", {}, `Graph of ${counted(graph.nodes.filter((node) => node.kind === "state").length, "state")}`),
    make("p", { class: "zoom" }, buttons),
    canvas,
    make(
      "p",
      { class: "quiet" },
      `A box is a state, with ${content}. An arrow is an action, in the colour of its steps' mean advantage. `,
      "Click either for its steps.",
    ),
  );
  section.draw = () => {
    if (canvas.firstChild || !section.isConnected) return;
    zoom(fill(canvas, drawGraph(group, graph)), 0);
    markInGraph(stepsOf(group).find((step) => step.id === readAddress().step));
  };
  section.open = byId("graph")?.open ?? false;
  return section;
}

/** Mark a step's state in the graph, and fade the actions that its episode did not take. */
function markInGraph(step) {
  for (const node of document.querySelectorAll("#graph .state")) {
    node.classList.toggle("chosen", +node.dataset.state === step?.source);
  }
  for (const edge of document.querySelectorAll("#graph .edge")) {
    const taken = edge.dataset.members.split(" ").includes(`${step?.episode.member}`);
    edge.classList.toggle("faded", Boolean(step) && !taken);
  }
}

function scrollToGraph() {
  byId("graph").open = true;
  byId("graph").draw();
  const canvas = document.querySelector("#graph .scroll");
  zoom(canvas, canvas.firstChild.viewBox.baseVal.width / canvas.firstChild.getBoundingClientRect().width);
  document.querySelector("#graph .chosen").scrollIntoView({ block: "center", inline: "center" });
}
