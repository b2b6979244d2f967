// A group's graph of states. Its episodes are merged wherever they pass through one state.

const NODE = { width: 50, height: 32, across: 78, down: 54 };

/**
 * The nodes and edges of a group's graph. A state stands in the row of the member that reached it first, to the right
 * of the state that it was reached from. An ending is a node too, shared by the episodes that came to it in one way.
 */
function layOut(group) {
  const nodes = new Map();
  const edges = new Map();
  const lanes = new Map();
  const nodeFor = (key, step, after, facts) => {
    if (!nodes.has(key)) {
      const lane = lanes.get(step.episode) ?? { row: lanes.size, free: 0 };
      const column = Math.max(lane.free, after ? after.column + 1 : 0);
      lanes.set(step.episode, { ...lane, free: column + 1 });
      nodes.set(key, { key, step, column, x: 36 + NODE.across * column, y: 38 + NODE.down * lane.row, ...facts });
    }
    return nodes.get(key);
  };
  const endingFor = (step, after, way) => {
    const node = nodeFor(`${step.episode.ending} ${way}`, step, after, { episodes: [] });
    node.episodes.push(step.episode);
    return node;
  };
  for (const step of stepsOf(group).toSorted((a, b) => a.index - b.index)) {
    const { episode, source, target } = step;
    const from = nodeFor(source, step, null, { state: source });
    const choice = JSON.stringify([source, step.action]);
    // The target is 0 after a success or a failure. A cut-off ends in a real state.
    const to = target ? nodeFor(target, step, from, { state: target }) : endingFor(step, from, choice);
    const key = `${choice} ${to.key}`;
    edges.set(key, { from, to, steps: [...(edges.get(key)?.steps ?? []), step] });
    if (target && step.index + 1 === episode.length) {
      edges.set(target, { from: to, to: endingFor(step, to, target), steps: [] });
    }
  }
  return { nodes: [...nodes.values()], edges: [...edges.values()] };
}

/** The SVG path of an edge. `rank` counts the earlier edges between the same nodes, which it must not cover. */
function edgePath({ from, to }, rank) {
  if (from === to) {
    const [x, top] = [from.x - 14 + 9 * (rank % 4), from.y - NODE.height / 2];
    return `M${x - 3},${top} C${x - 10},${top - 16} ${x + 10},${top - 16} ${x + 3},${top - 1}`;
  }
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const length = Math.hypot(dx, dy);
  // An edge to the next column is straight. Any other bends, to pass the nodes between and to miss its reverse.
  const bend = (dx === NODE.across ? 0 : Math.min(14 + length / 4, 58)) + 9 * rank;
  const control = { x: from.x + dx / 2 - (bend * dy) / length, y: from.y + dy / 2 + (bend * dx) / length };
  const border = (node) => {
    const [x, y] = [control.x - node.x, control.y - node.y];
    const share = 1 / Math.max(Math.abs(x) / (NODE.width / 2 + 1), Math.abs(y) / (NODE.height / 2 + 1));
    return `${node.x + share * x},${node.y + share * y}`;
  };
  return `M${border(from)} Q${control.x},${control.y} ${border(to)}`;
}

/** The attributes that make a part of the graph lead to a step, and tell of itself when it is pointed at. */
function leadingTo(step, label, describe) {
  const open = () => goToStep(step.group, step);
  return {
    role: "button",
    "aria-label": label,
    click: open,
    keydown: ({ key }) => key === "Enter" && open(),
    pointermove: (event) => showTip(event, describe()),
    pointerleave: hideTip,
  };
}

const stepName = (step) => `member ${step.episode.member}, step ${step.index}`;
const excerpt = (text) => (text.length > 300 ? `${text.slice(0, 300)}…` : text);

/** A table of the actions that were tried in a state. `tries` gives the last cell from an action's steps. */
function actionTable(group, state, heading, tries) {
  const { actionValue } = group.steps;
  const rows = [...Map.groupBy(stepsFrom(group, state), (step) => step.action)].map(([action, steps]) =>
    row(excerpt(action) || "(no action)", ...(actionValue ? [number(mean(steps.map((step) => step.actionValue)))] : []), tries(steps)),
  );
  const head = row("action from this state", ...(actionValue ? ["Q"] : []), heading);
  return rows.length > 0 && make("table", { class: "actions" }, head, rows);
}

/** What a state's node says: a main number, with its name, and perhaps the prior. */
function stateNumbers(group, state) {
  const steps = stepsFrom(group, state);
  const meanOf = (column) => (steps.length ? mean(steps.map((step) => step[column])) : null);
  if (hasValues(group)) return { name: "V", value: meanOf("stateValue"), prior: group.steps.prior && meanOf("prior") };
  if (!group.steps.distance) return { name: "steps from here", value: steps.length };
  const distances = steps.map((step) => step.distance).filter(known);
  return { name: "mean predicted distance", value: distances.length ? mean(distances) : null };
}

function stateNode(group, { state, step, x, y }, largest) {
  const { name, value, prior } = stateNumbers(group, state);
  const [first] = stepsFrom(group, state).toSorted((a, b) => a.index - b.index);
  const observation = first ? first.observation : group.texts[step.episode.end];
  const numbers = `${name} ${number(value)}${prior === undefined ? "" : `, prior ${number(prior)}`}`;
  const describe = () => [
    make("b", {}, numbers),
    make("p", { class: "text" }, excerpt(observation)),
    actionTable(group, state, "tries", (steps) => steps.length),
  ];
  const short = (each) => (known(each) && hasValues(group) && Math.abs(each) < 10 ? each.toFixed(3) : number(each));
  const shade = hasValues(group) && largest > 0 ? (55 * Math.max(0, value)) / largest : 0;
  const attributes = { class: "state", "data-state": state, transform: `translate(${x} ${y})`, tabindex: 0 };
  return make(
    "g",
    { ...attributes, ...leadingTo(first ?? step, `${numbers}: ${stepName(first ?? step)}`, describe) },
    nodeBox({ style: `--strength: ${shade}%` }),
    make("text", { class: "value", y: prior === undefined ? 4 : -2 }, short(value)),
    prior !== undefined && make("text", { class: "prior", y: 11 }, short(prior)),
  );
}

function nodeBox(attributes) {
  const { width, height } = NODE;
  return make("rect", { x: -width / 2, y: -height / 2, width, height, rx: 6, ...attributes });
}

function endingNode({ episodes, step, x, y }) {
  const { ending, member } = step.episode;
  const describe = () => episodes.map((episode) => make("div", {}, episodeTitle(episode)));
  const attributes = { class: `ending ${ending}`, transform: `translate(${x} ${y})`, tabindex: 0 };
  return make(
    "g",
    { ...attributes, ...leadingTo(step, episodeTitle(step.episode), describe) },
    nodeBox({ width: NODE.width + 18 }),
    make("text", { class: "value", x: 9, y: -2 }, ENDINGS[ending]),
    make("text", { class: "members", x: 9, y: 11 }, episodes[1] ? `${episodes.length} members` : `member ${member}`),
  );
}

function edgeLine(edge, rank, column, largest) {
  const d = edgePath(edge, rank);
  if (!edge.steps.length) return make("path", { class: "cut", d });
  const [step] = edge.steps;
  const size = mean(edge.steps.map((each) => each[column]));
  const describe = () => [
    make("p", { class: "text reply" }, excerpt(step.action)),
    make("table", {}, edge.steps.map((each) => row(stepName(each), stepNumbers(each)))),
  ];
  const members = edge.steps.map((each) => each.episode.member).join(" ");
  const width = 1 + (2.2 * Math.abs(size)) / (largest || 1);
  return make(
    "g",
    { class: `edge ${signClass(size)}`, "data-members": members, ...leadingTo(step, stepName(step), describe) },
    make("path", { class: "reach", d }),
    make("path", { d, "stroke-width": width, "marker-end": `url(#${signClass(size)})` }),
  );
}

/** The arrowhead for edges of one sign. */
function arrowhead(sign) {
  const size = { markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse" };
  const attributes = { id: sign, class: sign, viewBox: "0 0 8 8", refX: 7, refY: 4, orient: "auto", ...size };
  return make("marker", attributes, make("path", { d: "M0,0 8,4 0,8z" }));
}

function graphKey({ steps, hasIdentities }) {
  let content = steps.distance ? "its mean predicted steps to success" : "the number of steps that left it";
  if (steps.stateValue) content = steps.prior ? "its value V and below it the estimator's prior" : "its value V";
  return [
    `A box is a state, with ${content}.`,
    "An arrow is an action, in its steps' colour. Click either to go to the step.",
    !hasIdentities && "The file has no state identities, so states are merged by observation and commands.",
  ]
    .filter(Boolean)
    .join(" ");
}

/** The graph of a group, with its key. It starts folded unless training solved values on it. */
function graphSection(group) {
  const { nodes, edges } = layOut(group);
  const column = colouredBy(group);
  const states = nodes.filter((node) => node.state);
  const largestValue = highest(states.map((node) => stateNumbers(group, node.state).value));
  const largestStep = highest(stepsOf(group).map((step) => Math.abs(step[column])));
  const parallel = Map.groupBy(edges, ({ from, to }) => `${from.key} ${to.key}`);
  const svg = make(
    "svg",
    { width: highest(nodes.map((node) => node.x)) + NODE.width, height: highest(nodes.map((node) => node.y)) + 34 },
    make("defs", {}, ["gain", "loss", "level"].map(arrowhead)),
    [...parallel.values()].map((between) => between.map((edge, rank) => edgeLine(edge, rank, column, largestStep))),
    nodes.map((node) => (node.state ? stateNode(group, node, largestValue) : endingNode(node))),
  );
  return make(
    "details",
    { id: "graph", ...(hasValues(group) && { open: "" }) },
    make("summary", {}, `Graph of ${counted(states.length, "state")}`),
    make("div", { class: "scroll" }, svg),
    make("p", { class: "quiet" }, graphKey(group)),
  );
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
  document.querySelector("#graph .chosen").scrollIntoView({ block: "center", inline: "center" });
}
