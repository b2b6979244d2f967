// The page's data: runs, their arms, and their groups. `data.py` and `groups.py` write it.

const { runs, notes } = JSON.parse(byId("data").textContent);
const ENDINGS = { success: "success", failure: "failure", done: "done", truncated: "cut off" };
const MEASURES = { reward: "value", distance: "expected steps to success" };
const ARM_COLOURS = [
  [0.56, 255], [0.62, 45], [0.58, 160], [0.55, 335], [0.72, 92], [0.7, 210], [0.42, 295], [0.45, 22],
];

/** The colour of an arm, from a lightness and a hue. Past the chosen ones, the golden angle never repeats a hue. */
function armColour(index) {
  const [lightness, hue] = ARM_COLOURS[index] ?? [0.5, (137.508 * index) % 360];
  return `light-dark(oklch(${lightness} 0.16 ${hue}), oklch(${lightness + 0.17} 0.14 ${hue}))`;
}

const arms = [...Map.groupBy(runs, (run) => run.arm)].map(([name, members], index) => ({
  name,
  runs: members,
  colour: armColour(index),
}));

for (const run of runs) {
  run.groups = run.rounds.flatMap((round) =>
    round.groups.map((group, at) =>
      Object.assign(group, { run, round, task: round.tasks[at], id: `${round.number}.${group.number}` }),
    ),
  );
}

/** A run's metric in a round, or undefined. */
const metric = (run, key, round) => run.metrics[key]?.[run.logged.indexOf(round)] ?? undefined;

const hasValues = (group) => group.measure === "reward";
const stepName = (step) => `member ${step.episode.member} (${ENDINGS[step.episode.ending]}), step ${step.index}`;
const succeeded = (episode) => episode.ending === "success";
const successes = (group) => group.episodes.filter(succeeded).length;

/** A group's steps as objects, which its episodes get too. They are built when the group is first opened. */
function stepsOf(group) {
  if (group.allSteps) return group.allSteps;
  const columns = Object.entries(group.steps);
  let start = 0;
  for (const episode of group.episodes) {
    episode.steps = Array.from({ length: episode.length }, (_, index) => {
      const step = Object.fromEntries(columns.map(([name, column]) => [name, column[start + index]]));
      for (const name of ["observation", "reply", "action", "note", "sentence"]) step[name] = group.texts[step[name]];
      const calls = (step.calls ?? []).map((place) => group.texts[place]);
      return { ...step, calls, group, episode, index, place: start + index, id: `${episode.member}.${index}` };
    });
    start += episode.length;
  }
  group.allSteps = group.episodes.flatMap((episode) => episode.steps);
  group.stepsByState = Map.groupBy(group.allSteps, (step) => step.source);
  return group.allSteps;
}

/** The steps of a group that left a state. */
const stepsFrom = (group, state) => group.stepsByState.get(state) ?? [];

/** The mean of a column over the steps that have it, or null. */
function meanOf(steps, column) {
  const values = steps.map((step) => step[column]).filter(known);
  return values.length ? mean(values) : null;
}

/** The column whose sign gives a group's steps their colour: the one that says most about a single step. */
function colouredBy({ steps, round }) {
  if (steps.stepPart && round.rule !== "outcome") return "stepPart";
  return steps.advantage ? "advantage" : "credit";
}

const signClass = (value) => (value > 0 ? "gain" : value < 0 ? "loss" : "level");
