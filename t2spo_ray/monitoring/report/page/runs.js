// The page's data: runs, their arms, and their groups. `data.py` and `groups.py` write it.

const zipped = new Blob([Uint8Array.from(atob(byId("data").textContent), (byte) => byte.charCodeAt(0))]);
const { runs, notes } = await new Response(zipped.stream().pipeThrough(new DecompressionStream("gzip"))).json();

const ENDINGS = { success: "success", failure: "failure", done: "done", truncated: "cut off" };
const PHASES = { train: "training", eval: "held-out" };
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
  for (const round of run.rounds) {
    for (const group of round.groups) Object.assign(group, { run, round, id: `${round.number}.${group.number}` });
    round.byTask = new Map(round.groups.map((group) => [group.task, group]));
  }
}

/** A run's metric in a round, or undefined. */
const metric = (run, key, round) => run.metrics[key]?.[run.logged.indexOf(round)] ?? undefined;

/** A run's rounds of training or of evaluation, from the last to the first. */
const roundsOf = (run, phase) => run.rounds.filter((round) => round.phase === phase);
const groupsOf = (run, phase) => roundsOf(run, phase).flatMap((round) => round.groups);
const isHeldOut = (group) => group.round.phase === "eval";
const succeeded = (episode) => episode.ending === "success";
const stepName = (step) => `member ${step.episode.member} (${ENDINGS[step.episode.ending]}), step ${step.index}`;
const signClass = (value) => (value > 0 ? "gain" : value < 0 ? "loss" : "level");

/** The evaluation that one is compared with: the run's first, or for that one its last. */
function otherEvaluation(run, round) {
  const all = roundsOf(run, "eval");
  return round.phase === "eval" && all.length > 1 ? (round === all.at(-1) ? all[0] : all.at(-1)) : undefined;
}

/** A group, and if it is held out also its task's group in the other evaluation. The earlier comes first. */
function withPartner(group) {
  const partner = otherEvaluation(group.run, group.round)?.byTask.get(group.task);
  return partner ? [group, partner].sort((a, b) => a.round.number - b.round.number) : [group];
}

/** A group's successes and mean score, counted as the metrics do: a held-out episode that was not played fails. */
function resultOf(group) {
  const count = group.episodes.length + (isHeldOut(group) ? group.faults.length : 0);
  const [won, score] = [group.episodes.filter(succeeded).length, sum(group.episodes.map((each) => each.score)) / count];
  const wins = group.hasSuccess ? `won ${won} of ${count}, ` : "";
  const words = `${wins}${count > 1 ? "mean " : ""}score ${number(score)}`;
  return { won, score, words: group.episodes.length ? words : "not played" };
}

/** A group's steps, with their texts filled in. That is done when the group is first opened. */
function stepsOf(group) {
  group.steps ??= group.episodes.flatMap((episode) =>
    episode.steps.map((step, index) => {
      for (const name of ["observation", "reply", "action", "note", "sentence"]) step[name] = group.texts[step[name]];
      return Object.assign(step, { group, episode, index, id: `${group.round.number}.${episode.member}.${index}` });
    }),
  );
  return group.steps;
}

/** The steps of a group that left a state. */
const stepsFrom = (group, state) => stepsOf(group).filter((step) => step.source === state);

/** The mean of a number over the steps that have it, or null. */
function meanOf(steps, name) {
  const values = steps.map((step) => step[name]).filter(known);
  return values.length ? mean(values) : null;
}

/** What a group's algorithm predicted of states, if anything: its name, and its numbers before and after a step. */
function predictionOf(group) {
  const has = (name) => stepsOf(group).some((step) => known(step[name]));
  if (has("state_value")) return { name: "value", before: "state_value", after: (step) => step.action_value };
  const after = ({ episode, index }) =>
    episode.steps[index + 1] ? episode.steps[index + 1].distance : succeeded(episode) ? 0 : undefined;
  return has("distance") ? { name: "predicted steps to success", before: "distance", after } : undefined;
}
