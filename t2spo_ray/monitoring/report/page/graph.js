// A group's graph of states. Its episodes are merged wherever they pass through one state.

const NODE = { width: 50, height: 32, across: 74, down: 54 };

/**
 * The nodes and edges of a group's graph. Each member has a row, and a state stands in the row of the member that
 * reached it first, to the right of the state that it was reached from. An episode's ending is a node of its own.
 */
function layOut(group) {
  const nodes = new Map();
  const edges = new Map();
  const nextColumn = group.episodes.map(() => 0);
  const nodeFor = (key, step, after, facts) => {
    if (!nodes.has(key)) {
      const lane = group.episodes.indexOf(step.episode);
      const column = Math.max(nextColumn[lane], after ? after.column + 1 : 0);
      nextColumn[lane] = column + 1;
      nodes.set(key, { key, step, column, x: 36 + NODE.across * column, y: 38 + NODE.down * lane, ...facts });
    }
    return nodes.get(key);
  };
  const inTime = stepsOf(group).toSorted((a, b) => a.index - b.index);
  for (const step of inTime) {
    const { episode, source, target } = step;
    const from = nodeFor(source, step, null, { state: source });
    const ending = (after) => nodeFor(`end ${episode.member}`, step, after, { episode });
    const to = target ? nodeFor(target, step, from, { state: target }) : ending(from);
    const key = JSON.stringify([source, step.action, to.key]);
    edges.set(key, { from, to, steps: [...(edges.get(key)?.steps ?? []), step] });
    if (target && step.index + 1 === episode.length) edges.set(episode, { from: to, to: ending(to), steps: [] });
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

/** A table of the actions that were tried in a state. `tries` gives the cell for an action's steps. */
function actionTable(group, state, tries) {
  const term = group.values?.terms[0];
  const rows = [...Map.groupBy(stepsFrom(group, state), (step) => step.action)].map(([action, steps]) =>
    row(excerpt(action) || "(no action)", ...(term ? [number(term.actionValues[steps[0].place])] : []), tries(steps)),
  );
  const head = make("tr", { class: "quiet" }, ["action", term && "Q", "tries"].map((name) => name && make("td", {}, name)));
  return rows.length > 0 && make("table", { class: "actions" }, head, rows);
}

/** What a state's node says: a main number, with its name, and perhaps the prior. */
function stateNumbers(group, state) {
  if (group.values) return { name: "V", value: group.values.terms[0].values[state], prior: group.values.prior?.[state] };
  const steps = stepsFrom(group, state);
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
    actionTable(group, state, (steps) => steps.length),
  ];
  const short = (each) => (known(each) && group.values && Math.abs(each) < 10 ? each.toFixed(3) : number(each));
  const shade = group.values && largest > 0 ? (55 * Math.max(0, value)) / largest : 0;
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

function endingNode({ episode, step, x, y }) {
  const title = episodeTitle(episode);
  return make(
    "g",
    { class: `ending ${episode.ending}`, transform: `translate(${x} ${y})`, tabindex: 0, ...leadingTo(step, title, () => title) },
    nodeBox({ x: -NODE.width / 2, width: NODE.width + 14 }),
    make("text", { class: "value", x: 7, y: -2 }, ENDINGS[episode.ending]),
    make("text", { class: "prior", x: 7, y: 11 }, `member ${episode.member}`),
  );
}

function edgeLine(edge, rank, column, largest) {
  const d = edgePath(edge, rank);
  if (!edge.steps.length) return make("path", { class: "cut", d });
  const [step] = edge.steps;
  const size = mean(edge.steps.map((each) => each[column]));
  const describe = () => [
    make("p", { class: "text reply" }, excerpt(step.action)),
    make("table", {}, edge.steps.slice(0, 12).map((each) => row(stepName(each), stepNumbers(each)))),
  ];
  const attributes = { class: `edge ${signClass(size)}`, "data-members": edge.steps.map((each) => each.episode.member).join(" ") };
  return make(
    "g",
    { ...attributes, ...leadingTo(step, stepName(step), describe) },
    make("path", { class: "reach", d }),
    make("path", { d, "stroke-width": 1 + (2.2 * Math.abs(size)) / (largest || 1), "marker-end": `url(#${signClass(size)})` }),
  );
}

function graphKey(group) {
  const { values, steps, hasIdentities } = group;
  const cutOff = group.episodes.some((episode) => episode.ending === "truncated");
  let box = "A box is a state, with the number of steps that left it.";
  if (steps.distance) box = "A box is a state, with its mean predicted distance to success, in steps.";
  if (values) box = `A box is a state, with its value V${values.prior ? " and below it the estimator's prior" : ""}; a success is worth 1.`;
  return [
    box,
    "An arrow is an action, in its steps' colour. Click either to go to the step.",
    group.round.rule !== "graph" && `${group.round.algorithm} does not solve values on this graph.`,
    values?.terms.length > 1 && `These values gave ${percent(values.terms[0].share)} of the credit; a step has the others too.`,
    values?.prior && !values.terms[0].hasPrior && "The prior had no trust, so these values do not use it.",
    values?.prior && cutOff && "The prior at a cut-off is not stored: it is solved from the stored credit, or is ? if that leaves it open.",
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
  const arrow = { viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" };
  const svg = make(
    "svg",
    { width: highest(nodes.map((node) => node.x)) + NODE.width, height: highest(nodes.map((node) => node.y)) + 34 },
    make("defs", {}, ["gain", "loss", "level"].map((id) => make("marker", { id, class: id, ...arrow }, make("path", { d: "M0,0 8,4 0,8z" })))),
    [...parallel.values()].map((between) => between.map((edge, rank) => edgeLine(edge, rank, column, largestStep))),
    nodes.map((node) => (node.state ? stateNode(group, node, largestValue) : endingNode(node))),
  );
  return make(
    "details",
    { id: "graph", ...(group.values && { open: "" }) },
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
    edge.classList.toggle("faded", Boolean(step) && !edge.dataset.members.split(" ").includes(`${step.episode.member}`));
  }
}

function scrollToGraph() {
  byId("graph").open = true;
  document.querySelector("#graph .chosen").scrollIntoView({ block: "center", inline: "center" });
}
