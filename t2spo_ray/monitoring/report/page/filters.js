// The controls that choose a group, and the words on what the page leaves out.

const form = byId("filters").elements;

/** The successes and the other episodes in turn, so that each success stands beside one that was none. */
function alternating(episodes) {
  const [won, lost] = [episodes.filter(succeeded), episodes.filter((episode) => !succeeded(episode))];
  return won.length && lost.length ? episodes.flatMap((_, at) => [won[at], lost[at]]).filter(Boolean) : [];
}

/** The outcome filters. `pick` gives the episodes of a group to show, and a group with none does not fit. */
const OUTCOMES = new Map([
  ["", { label: "any", pick: (episodes) => episodes }],
  ["mixed", { label: "mixed: success beside failure", pick: alternating }],
  ["success", { label: "success", pick: (episodes) => episodes.filter(succeeded) }],
  ["failure", { label: "failure, or cut off", pick: (episodes) => episodes.filter((each) => !succeeded(each)) }],
  ["truncated", { label: "cut off", pick: (episodes) => episodes.filter((each) => each.ending === "truncated") }],
]);

const FILTERS = {
  round: (group, round) => `${group.round.number}` === round,
  type: (group, type) => group.type === type,
  outcome: (group, outcome) => OUTCOMES.get(outcome).pick(group.episodes).length > 0,
};

/** What an address shows: its run, the groups that fit, and one of them. A filter that the run lacks is dropped. */
function viewOf(address) {
  const run = runs.find((each) => each.name === address.run) ?? runs[0];
  const state = {
    ...address,
    run: run.name,
    round: run.played.includes(+address.round) ? `${+address.round}` : "",
    type: run.groups.some((group) => group.type === address.type) ? address.type : "",
    outcome: OUTCOMES.has(address.outcome) ? address.outcome : "",
  };
  const fits = (group) => Object.entries(FILTERS).every(([key, passes]) => !state[key] || passes(group, state[key]));
  const groups = run.groups.filter(fits);
  return { state, run, groups, group: groups.find((group) => group.id === address.group) ?? groups[0] };
}

/** The state after a switch of run: the same task in the nearest round, with the filters that let it through. */
function inOtherRun({ state, group }, name) {
  const task = state.task || group?.task || "";
  const apart = (other) => Math.abs(other.round.number - (group?.round.number ?? 0));
  const alike = runs.find((run) => run.name === name).groups.filter((other) => other.task === task);
  const [same] = alike.sort((a, b) => apart(a) - apart(b));
  if (!same) return { ...state, run: name, group: "", task };
  const blocking = Object.keys(FILTERS).filter((key) => state[key] && !FILTERS[key](same, state[key]));
  return { ...state, ...Object.fromEntries(blocking.map((key) => [key, ""])), run: name, group: same.id, task: "" };
}

function changeFilter({ target: { name, value } }) {
  const before = viewOf(readAddress());
  const { state, group } = viewOf(
    name === "run" ? inOtherRun(before, value) : { ...before.state, group: before.group?.id, [name]: value, task: "" },
  );
  go({ ...state, group: group?.id ?? "", step: "" });
}

function offer(select, options, chosen) {
  fill(select, options.map(([value, text]) => make("option", { value }, text))).value = chosen;
}

function showFilters({ state, run, groups, group }) {
  const roundLabel = (number) => {
    const round = run.rounds.find((each) => each.number === number);
    if (!round) return `${number} (not here)`;
    return round.groups.length < round.tasks.length ? `${number} (sample)` : `${number}`;
  };
  const result = (each) =>
    each.hasSuccess
      ? `won ${successes(each)} of ${each.episodes.length}`
      : `mean score ${number(mean(each.episodes.map((episode) => episode.score)))}`;
  const groupLabel = (each) => `round ${each.round.number}, group ${each.number}, ${result(each)}: ${each.task}`;
  const types = distinct(run.groups.map((each) => each.type)).filter(Boolean).sort();
  offer(form.run, runs.map(({ name }) => [name, name]), run.name);
  offer(form.round, [["", "any"], ...run.played.map((number) => [number, roundLabel(number)])], state.round);
  offer(form.type, [["", "any"], ...types.map((type) => [type, type])], state.type);
  offer(form.outcome, [...OUTCOMES].map(([value, { label }]) => [value, label]), state.outcome);
  offer(form.group, groups.map((each) => [each.id, groupLabel(each)]), group?.id);
  form.type.parentElement.hidden = !types.length;
  form.outcome.parentElement.hidden = !state.outcome && !run.groups.some((each) => each.hasSuccess);
}

const wholeRoundCommand = (run, round) => make("code", {}, `${run.command} --round ${round} --out round-${round}.html`);

/** Words on how much of the run, and of the open round, the page has. */
function samplingNote({ state, run, group }) {
  if (!run.played.length) return "";
  const number = +state.round || group?.round.number;
  const round = run.rounds.find((each) => each.number === number);
  const whole = (each) => each.groups.length === each.tasks.length;
  const groups = counted(run.groups.length, "training group");
  const extent =
    run.rounds.length === run.played.length && run.rounds.every(whole)
      ? `This page has the whole run: ${groups}.`
      : `This page is a sample: ${groups}, from ${run.rounds.length} of the run's ${run.played.length} rounds.`;
  if (!number || (round && whole(round) && !group?.shortened)) return extent;
  let part = "Long texts are shortened";
  if (!round) part = `It has nothing of round ${number}`;
  else if (!whole(round)) {
    part = `Of round ${number} it has the first ${round.groups.length} of ${round.tasks.length} groups`;
  }
  return [`${extent} ${part}. For the whole round: `, wholeRoundCommand(run, number)];
}

/** Words on a run, task or group that was asked for and is not in the page. */
function missingNote(address, { run, group }) {
  if (address.run && address.run !== run.name) return `This page has no run ${address.run}.`;
  if (address.task) {
    const round = run.rounds.find((each) => each.tasks.includes(address.task));
    const where = round && [` The run played it in round ${round.number}: `, wholeRoundCommand(run, round.number)];
    return [`This page has no group of the task ${address.task} from ${run.name}.`, where];
  }
  if (!address.group || address.group === group?.id) return "";
  const [round, number] = address.group.split(".");
  const command = run.played.includes(+round) && [" For the whole round: ", wholeRoundCommand(run, +round)];
  return [`The address names group ${number} of round ${round}, which is not among the groups here.`, command];
}
