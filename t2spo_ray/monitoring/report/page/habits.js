// The open run's worst habits, for the task type that the filter has chosen.

function habitExample(run, { round, group, member, step, score, baseline }) {
  const state = { run: run.name, phase: "train", group: `${round}.${group}`, step: `${round}.${member}.${step}` };
  const place = `round ${round}, group ${group}, member ${member}, step ${step}`;
  return make("li", {}, link(state, place), `: ${number(score)} against ${number(baseline)}`);
}

function habitItem(run, { kind, taken, observation, tries, score, baseline, cost, examples }) {
  const scores = `its episodes scored ${number(score)} on average, and all from the same states ${number(baseline)}`;
  return make(
    "li",
    { class: "habit" },
    make("div", { class: "text reply" }, make("b", {}, taken ? "" : "passing up ", kind || "(an empty action)")),
    observation && make("div", { class: "text quiet" }, `after: ${observation}`),
    make("p", {}, `Cost ${number(cost)}: in ${tries} tries, ${scores}.`),
    make(
      "ul",
      {},
      examples.map((each) => habitExample(run, each)),
    ),
    !examples.length && make("p", { class: "quiet" }, "No example is among this page's groups."),
  );
}

function showHabits(run, type) {
  const habits = new Map(run.habits).get(type) ?? [];
  const rounds = counted(roundsOf(run, "train").length, "training round");
  const scope = `all ${rounds} of ${run.name}${type ? `, in tasks of the type ${type}` : ""}`;
  const words = habits.length
    ? `The choices that cost the most score over ${scope}. Each is compared where episodes of a group reached ` +
      "one state and acted differently, and is listed only if luck is an unlikely cause. A cost is the tries " +
      "times the gap in score. A # is any number or id."
    : `Over ${scope}, no choice scored less than others from the same state by more than luck explains.`;
  byId("habits").hidden = !roundsOf(run, "train").length;
  fill(
    byId("habit-list"),
    make("p", { class: "quiet" }, words),
    make(
      "ol",
      { class: "charts" },
      habits.map((habit) => habitItem(run, habit)),
    ),
  );
}
