// The controls that choose a group, and the words on what the page leaves out.

const form = byId("filters").elements;

/** The successes and the other episodes in turn, so that each success stands beside one that was none. */
function alternating({ episodes }) {
  const [won, lost] = [episodes.filter(succeeded), episodes.filter((episode) => !succeeded(episode))];
  return won.length && lost.length ? episodes.flatMap((_, at) => [won[at], lost[at]]).filter(Boolean) : [];
}

/** The filter of held-out tasks whose result moved one way between two evaluations: in successes, or else in score. */
const changed = (sign) => (group) => {
  const [first, last = first] = withPartner(group).map(resultOf);
  return Math.sign(last.won - first.won || last.score - first.score) === sign;
};

const all = (group) => group.episodes;
const ended = (passes) => (group) => group.episodes.filter(passes);

/** The outcome filters. `pick` gives the episodes of a group to show, and by default one with none does not fit. */
const OUTCOMES = new Map([
  ["", { label: "any", pick: all }],
  ["better", { label: "better than at the start", pick: all, fits: changed(1), phase: "eval" }],
  ["worse", { label: "worse than at the start", pick: all, fits: changed(-1), phase: "eval" }],
  ["mixed", { label: "success beside failure", pick: alternating }],
  ["success", { label: "success", pick: ended(succeeded) }],
  ["failure", { label: "no success", pick: ended((each) => !succeeded(each)) }],
  ["truncated", { label: "cut off", pick: ended((each) => each.ending === "truncated") }],
]);
const outcomesOf = (phase) => new Map([...OUTCOMES].filter(([, each]) => (each.phase ?? phase) === phase));

const FILTERS = {
  round: (group, round) => `${group.round.number}` === round,
  type: (group, type) => group.type === type,
  outcome: (group, outcome) => OUTCOMES.get(outcome).fits?.(group) ?? OUTCOMES.get(outcome).pick(group).length > 0,
};

const phasesOf = (run) => Object.keys(PHASES).filter((phase) => roundsOf(run, phase).length);
const typesOf = (run) =>
  distinct([...run.rounds.flatMap((round) => round.groups.map((group) => group.type)), ...new Map(run.habits).keys()]);

/** What an address shows: its run, the groups that fit, and one of them. A filter that the run lacks is dropped. */
function viewOf(address) {
  const run = runs.find((each) => each.name === address.run) ?? runs[0];
  const phase = phasesOf(run).includes(address.phase) ? address.phase : (phasesOf(run)[0] ?? "train");
  const state = {
    ...address,
    run: run.name,
    phase,
    round: roundsOf(run, phase).some((round) => `${round.number}` === address.round) ? address.round : "",
    type: typesOf(run).includes(address.type) ? address.type : "",
    outcome: outcomesOf(phase).has(address.outcome) ? address.outcome : "",
  };
  // A held-out task is listed once, so an evaluation is always chosen.
  const named = groupsOf(run, phase).find((group) => group.id === address.group);
  if (phase === "eval") state.round ||= `${(named ?? groupsOf(run, phase)[0])?.round.number ?? ""}`;
  const fits = (group) => Object.entries(FILTERS).every(([key, passes]) => !state[key] || passes(group, state[key]));
  const groups = groupsOf(run, phase).filter(fits);
  return { state, run, groups, group: groups.includes(named) ? named : groups[0] };
}

/** The state after a switch of run: the same task in the nearest round, with the filters that let it through. */
function inOtherRun({ state, group }, name) {
  const task = state.task || group?.task || "";
  const apart = (other) => Math.abs(other.round.number - (group?.round.number ?? 0));
  const alike = groupsOf(
    runs.find((run) => run.name === name),
    state.phase,
  ).filter((other) => other.task === task);
  const [same] = alike.sort((a, b) => apart(a) - apart(b));
  if (!same) return { ...state, run: name, group: "", task };
  const blocking = Object.keys(FILTERS).filter((key) => state[key] && !FILTERS[key](same, state[key]));
  return { ...state, ...Object.fromEntries(blocking.map((key) => [key, ""])), run: name, group: same.id, task: "" };
}

function changeFilter({ target: { name, value } }) {
  const before = viewOf(readAddress());
  const kept = name === "phase" ? { round: "", group: "" } : { group: before.group?.id };
  const { state, group } = viewOf(
    name === "run" ? inOtherRun(before, value) : { ...before.state, ...kept, [name]: value, task: "" },
  );
  go({ ...state, group: group?.id ?? "", step: "" });
}

function offer(select, options, chosen) {
  fill(
    select,
    options.map(([value, text]) => make("option", { value }, text)),
  ).value = chosen;
}

function showFilters({ state, run, groups, group }) {
  const extent = ({ groups, total }) => (groups.length === total ? "" : groups.length ? " (sample)" : " (not here)");
  const rounds = roundsOf(run, state.phase)
    .map((round) => [round.number, round.number + extent(round)])
    .reverse();
  const results = (each) =>
    withPartner(each)
      .map((one) => resultOf(one).words)
      .join(" → ");
  const place = (each) => (isHeldOut(each) ? "" : `round ${each.round.number}, group ${each.number}, `);
  const groupLabel = (each) => `${place(each)}${results(each)}: ${excerpt(each.task, 80)}`;
  const types = typesOf(run).filter(Boolean).sort();
  offer(
    form.run,
    runs.map(({ name }) => [name, name]),
    run.name,
  );
  offer(
    form.phase,
    phasesOf(run).map((phase) => [phase, PHASES[phase]]),
    state.phase,
  );
  offer(form.round, state.phase === "eval" ? rounds : [["", "any"], ...rounds], state.round);
  offer(form.type, [["", "any"], ...types.map((type) => [type, type])], state.type);
  offer(
    form.outcome,
    [...outcomesOf(state.phase)].map(([value, { label }]) => [value, label]),
    state.outcome,
  );
  offer(
    form.group,
    groups.map((each) => [each.id, groupLabel(each)]),
    group?.id,
  );
  form.type.parentElement.hidden = !types.length;
}

/** The command for a page with every episode of a round, and of the evaluation that it is compared with. */
function wholeRoundCommand(run, round) {
  const options = [otherEvaluation(run, round), round].map((each) => (each ? ` --round ${each.number}` : "")).join("");
  return [" For the whole round: ", make("code", {}, `${run.command}${options} --out round-${round.number}.html`)];
}

/** Words on the open round's result, which is that of all its episodes, and on how many of them the page has. */
function samplingNote({ state: { phase, round: chosen }, run, group }) {
  const rounds = roundsOf(run, phase);
  if (!rounds.length) return "";
  const [here, total] = [groupsOf(run, phase).length, sum(rounds.map((each) => each.total))];
  const groups = counted(total, `${PHASES[phase]} group`);
  const extent = `This page has ${here === total ? "all" : `${here} of`} the run's ${groups}.`;
  const round = group?.round ?? rounds.find((each) => `${each.number}` === chosen);
  if (!round) return extent;
  const [episodes, success, score] = ["episodes", "success", "score"].map((key) =>
    metric(run, `${phase}/${key}`, round.number),
  );
  const result = `${known(success) ? `${percent(success)} success and ` : ""}a mean score of ${number(score)}`;
  const isSample = round.groups.length < round.total;
  return [
    known(episodes) &&
      known(score) &&
      `Round ${round.number} had ${result}, over ${counted(episodes, `${PHASES[phase]} episode`)}. `,
    extent,
    isSample && ` Of round ${round.number} it has ${round.groups.length} of ${round.total}.`,
    group?.shortened && " Long texts are shortened, and large images scaled down.",
    (isSample || group?.shortened) && wholeRoundCommand(run, round),
  ];
}

/** Words on a run, task or group that was asked for and is not in the page. */
function missingNote(address, { run, group }) {
  if (address.run && address.run !== run.name) return `This page has no run ${address.run}.`;
  if (address.task) return `This page has no group of the task ${address.task} from ${run.name}.`;
  if (!address.group || address.group === group?.id) return "";
  const [round, number] = address.group.split(".");
  return `The address names group ${number} of round ${round}, which is not among the groups here.`;
}
