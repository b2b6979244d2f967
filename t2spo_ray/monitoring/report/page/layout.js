// Where a graph's boxes and lines go. dagre places them in columns, and lines bend only in the gaps between columns.

const BOX = { state: { width: 54, height: 34 }, ending: { width: 72, height: 34 }, action: { width: 108, height: 28 } };
const COLUMN_GAP = 72;
const ARROW_ROOM = 7;

/**
 * The nodes and links of a group's graph. Each action is a node between two states, so that it has a place of its own
 * to be read and clicked, also where it leads back to its own state.
 */
function graphOf(group) {
  const nodes = new Map();
  const links = [];
  const nodeFor = (key, facts) => nodes.get(key) ?? nodes.set(key, { key, steps: [], ...facts }).get(key);
  const stateFor = (state, step) => nodeFor(`state ${state}`, { kind: "state", state, step });
  for (const step of stepsOf(group).toSorted((a, b) => a.index - b.index)) {
    const { episode, source, target } = step;
    const choice = JSON.stringify([source, step.action]);
    const from = stateFor(source, step);
    from.isStart ||= step.index === 0;
    const ending = (way) => nodeFor(`${episode.ending} ${way}`, { kind: "ending", step });
    // The target is 0 after a success or a failure. A cut-off ends in a real state.
    const to = target ? stateFor(target, step) : ending(choice);
    const action = nodeFor(`${choice} ${to.key}`, { kind: "action", step });
    if (action.steps.push(step) === 1) links.push({ from, to: action, action }, { from: action, to, action });
    if (step.index + 1 < episode.steps.length) continue;
    const end = target ? ending(target) : to;
    if (end.steps.push(step) === 1 && target) links.push({ from: to, to: end });
  }
  return { nodes: [...nodes.values()], links };
}

/** For each node, the fewest links that lead to it from an episode's first state. */
function depthsOf(nodes, links) {
  const leaving = Map.groupBy(links, (link) => link.from);
  const depths = new Map(nodes.filter(({ isStart }) => isStart).map((node) => [node, 0]));
  for (const [node, depth] of depths) {
    for (const { to } of leaving.get(node) ?? []) if (!depths.has(to)) depths.set(to, depth + 1);
  }
  return depths;
}

/** Give each node its `x` and `y`, and each link its SVG `path`. Returns the size of the whole. */
function layOut({ nodes, links }) {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ rankdir: "LR", align: "UL", ranksep: COLUMN_GAP, nodesep: 10, edgesep: 8, marginx: 4, marginy: 6 });
  const names = new Map(nodes.map((node, at) => [node, `n${at}`]));
  for (const node of nodes) graph.setNode(names.get(node), Object.assign(node, BOX[node.kind]));
  const depths = depthsOf(nodes, links);
  links.forEach((link, at) => {
    // Left to itself, dagre breaks cycles along the longest walk, which makes the graph many times as wide.
    link.back = depths.get(link.to) < depths.get(link.from);
    const ends = [names.get(link.from), names.get(link.to)];
    graph.setEdge(...(link.back ? ends.reverse() : ends), link, `e${at}`);
  });
  dagre.layout(graph);

  const columns = Map.groupBy(nodes, (node) => Math.round(node.x));
  const widths = new Map([...columns].map(([x, own]) => [x, highest(own.map((node) => node.width))]));
  const stop = ({ x, y }) => ({ x, y, half: widths.get(Math.round(x)) / 2 + ARROW_ROOM });
  const ports = [];
  for (const link of links) {
    const between = link.points.slice(1, -1).filter(({ x }) => widths.has(Math.round(x)));
    link.stops = [link.from, ...(link.back ? between.reverse() : between), link.to].map(stop);
    ports.push({ node: link.from, own: link.stops[0], next: link.stops[1] });
    ports.push({ node: link.to, own: link.stops.at(-1), next: link.stops.at(-2) });
  }
  // Lines meet a side of a box at different heights, in the order of where they come from.
  for (const side of Map.groupBy(ports, ({ node, next }) => `${next.x > node.x} ${node.key}`).values()) {
    side.sort((a, b) => a.next.y - b.next.y);
    side.forEach(({ node, own }, at) => (own.y += node.height * ((at + 1) / (side.length + 1) - 0.5)));
  }
  spreadBends(links);
  for (const link of links) link.path = pathThrough(link);
  return graph.graph();
}

/** Give each line its own place to bend in a gap, as a share of the gap's width, so that steep lines do not merge. */
function spreadBends(links) {
  const hops = links.flatMap(({ stops }) =>
    stops.slice(1).map((next, at) => {
      const [left, right] = [stops[at], next].sort((a, b) => a.x - b.x);
      return { next, left, right, rises: right.y < left.y };
    }),
  );
  for (const gap of Map.groupBy(hops, ({ left, rises }) => `${Math.round(left.x)} ${rises}`).values()) {
    gap.sort((a, b) => (a.rises ? 1 : -1) * (a.left.y - b.left.y));
    // Only lines that pass the same heights need to keep apart.
    const bundles = [];
    for (const hop of gap) {
      const last = bundles.at(-1)?.at(-1);
      const overlaps = last && (hop.rises ? hop.right.y < last.left.y : hop.right.y > last.left.y);
      if (overlaps) bundles.at(-1).push(hop);
      else bundles.push([hop]);
    }
    for (const bundle of bundles) bundle.forEach(({ next }, at) => (next.bend = (at + 1) / (bundle.length + 1)));
  }
}

/** A line that is level within each column that it passes, where dagre has kept its height free of boxes. */
function pathThrough({ from, to, stops }) {
  const way = Math.sign(to.x - from.x);
  const curves = stops.slice(1).map((next, at) => {
    const [start, end] = [stops[at].x + way * stops[at].half, next.x - way * next.half];
    const middle = Math.min(start, end) + next.bend * Math.abs(end - start);
    return `H${start} C${middle},${stops[at].y} ${middle},${next.y} ${end},${next.y}`;
  });
  return `M${from.x + (way * from.width) / 2},${stops[0].y} ${curves.join(" ")} H${to.x - (way * to.width) / 2}`;
}
