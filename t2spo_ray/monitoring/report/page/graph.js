// A group's graph of states. Its episodes are merged wherever they pass through one state.

const LABEL_CHARS = 18;
const OPEN_NODES = 120; // a larger graph takes long enough to lay out that it starts folded

/** The attributes that make a part of the graph lead to a step, and tell of itself under the pointer or the focus. */
function leadingTo(step, label, describe) {
  const open = () => goToStep(step.group, step);
  return {
    role: "button",
    tabindex: 0,
    "aria-label": label,
    "data-opens": step.id,
    click: open,
    keydown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), open()),
    pointermove: (event) => showTip(event, describe()),
    focus: ({ target }) => target.matches(":focus-visible") && showTip(cornerOf(target), describe()),
    pointerleave: hideTip,
    blur: hideTip,
  };
}

/** A table of the actions that were tried in a state. `tries` gives the last cell from an action's steps. */
function actionTable(group, state, heading, tries) {
  const expected = (steps) => (group.steps.after ? [number(meanOf(steps, "after"))] : []);
  const rows = [...Map.groupBy(stepsFrom(group, state), (step) => step.action)].map(([action, steps]) =>
    row(excerpt(action) || "(no action)", ...expected(steps), tries(steps)),
  );
  const head = row("tried in this state", ...(group.steps.after ? ["after"] : []), heading);
  return rows.length > 0 && make("table", { class: "actions" }, head, rows);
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

function stateNode(node, shadeOf) {
  const { group, episode } = node.step;
  const steps = stepsFrom(group, node.state).toSorted((a, b) => a.index - b.index);
  const step = steps[0] ?? node.step;
  const value = group.steps.before ? meanOf(steps, "before") : steps.length;
  const said = `${group.steps.before ? MEASURES[group.measure] : "steps from here"} ${number(value)}`;
  const describe = () => [
    make("b", {}, said),
    make("p", { class: "text" }, excerpt(steps[0]?.observation ?? group.texts[episode.end])),
    actionTable(group, node.state, "tries", (tries) => tries.length),
  ];
  return make(
    "g",
    { class: "state", "data-state": node.state, ...leadingTo(step, `${said}: ${stepName(step)}`, describe) },
    box(node, { style: `--strength: ${shadeOf(value)}%` }),
    label(node, known(value) && Math.abs(value) < 1 ? number(+value.toFixed(3)) : number(value)),
  );
}

function endingNode(node) {
  const { ending, member } = node.step.episode;
  const describe = () => node.steps.map((step) => make("div", {}, episodeTitle(step.episode)));
  return make(
    "g",
    { class: `ending ${ending}`, ...leadingTo(node.step, episodeTitle(node.step.episode), describe) },
    box(node),
    label(node, ENDINGS[ending], node.steps[1] ? `${node.steps.length} members` : `member ${member}`),
  );
}

/** An action's label, with its line from the state before it and its arrow to the one after. */
function actionArrow(node, [into, onward], column, largest) {
  const { step, steps } = node;
  const size = meanOf(steps, column);
  const width = 1.5 + (2 * Math.abs(size)) / (largest || 1);
  const describe = () => [
    make("p", { class: "text reply" }, excerpt(step.action)),
    make("table", {}, steps.map((each) => row(stepName(each), stepNumbers(each)))),
  ];
  const members = steps.map((each) => each.episode.member).join(" ");
  const words = step.action.trim().replace(/\s+/g, " ") || "(no action)";
  const fitting = [...words.slice(0, 4 * LABEL_CHARS)];
  const perLine = /[\u2e80-\uffff]/.test(words) ? LABEL_CHARS / 2 : LABEL_CHARS; // such scripts are twice as wide
  const space = fitting.length > perLine ? fitting.lastIndexOf(" ", perLine) : -1;
  const rest = fitting.splice(space > 3 ? space : perLine);
  const second = rest.slice(0, perLine).join("").trim() + (rest.length > perLine ? "…" : "");
  return make(
    "g",
    { class: `edge ${signClass(size)}`, "data-members": members, ...leadingTo(step, `${excerpt(words)}: ${stepName(step)}`, describe) },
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

function graphKey({ steps, measure, hasIdentities }) {
  const content = steps.before ? `its mean ${MEASURES[measure]}` : "the number of steps that left it";
  return [
    `A box is a state, with ${content}. An arrow is an action, in its steps' colour. Click either to go to the step.`,
    !hasIdentities && " The file has no state identities, so each state is its whole history.",
  ];
}

function drawGraph(group, graph) {
  const { width, height } = layOut(graph);
  const column = colouredBy(group);
  const largestStep = highest(stepsOf(group).map((step) => Math.abs(step[column])));
  const largestValue = group.measure === "reward" ? highest(group.steps.before) : 0;
  const shadeOf = (value) => (largestValue > 0 ? (55 * Math.max(0, value)) / largestValue : 0);
  const linksOf = Map.groupBy(graph.links, (link) => link.action);
  const draw = {
    state: (node) => stateNode(node, shadeOf),
    action: (node) => actionArrow(node, linksOf.get(node), column, largestStep),
    ending: endingNode,
  };
  return make(
    "svg",
    { width, height },
    make("defs", {}, ["gain", "loss", "level"].map(arrowhead)),
    linksOf.get(undefined)?.map((link) => make("path", { class: "cut", d: link.path })),
    graph.nodes.map((node) => draw[node.kind](node)),
  );
}

/** The graph of a group, with its key. It is laid out when it is first opened, and stays open from group to group. */
function graphSection(group) {
  const graph = graphOf(group);
  const canvas = make("div", { class: "scroll" });
  const section = make(
    "details",
    { id: "graph", toggle: () => section.open && section.draw() },
    make("summary", {}, `Graph of ${counted(graph.nodes.filter((node) => node.kind === "state").length, "state")}`),
    canvas,
    make("p", { class: "quiet" }, graphKey(group)),
  );
  section.draw = () => {
    if (canvas.firstChild) return;
    fill(canvas, drawGraph(group, graph));
    canvas.scrollTop = graph.nodes[0].y - canvas.clientHeight / 2;
    markInGraph(stepsOf(group).find((step) => step.id === readAddress().step));
  };
  section.open = byId("graph")?.open ?? (group.round.rule === "graph" && graph.nodes.length <= OPEN_NODES);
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
  document.querySelector("#graph .chosen").scrollIntoView({ block: "center", inline: "center" });
}
