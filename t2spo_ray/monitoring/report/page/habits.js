// The open run's worst habits, for the task type that the filter has chosen.

const sum = (values) => values.reduce((a, b) => a + b, 0);

function habitExample(run, { round, group, member, step, action, observation, change }) {
  const click = () => go({ hide: readAddress().hide, run: run.name, group: `${round}.${group}`, step: `${member}.${step}` });
  const place = `round ${round}, group ${group}, member ${member}, step ${step}`;
  return make(
    "li",
    {},
    make("button", { type: "button", click }, place),
    ` lost ${number(-change)}`,
    make("div", { class: "text quiet" }, observation),
    make("div", { class: "text action" }, action),
  );
}

function habitItem(run, { kind, rounds, tries, losses, change, examples }) {
  const chart = plot([{ colour: "var(--loss)", points: rounds.map((round, at) => [round, losses[at]]) }], {
    name: `Losses of ${kind} by round`,
    xLabel: "round; height: steps that lost",
    height: 110,
    xCovers: run.played,
    describe: (round) => `round ${round}: ${losses[rounds.indexOf(round)]} of ${tries[rounds.indexOf(round)]} lost`,
  });
  return make(
    "li",
    { class: "habit" },
    make("div", { class: "text reply" }, make("b", {}, kind || "(no action)")),
    make("p", {}, `Lost in ${sum(losses)} of ${sum(tries)} tries, with a mean change of ${signed(change)}.`),
    chart,
    make("details", {}, make("summary", {}, "Examples"), make("ul", {}, examples.map((each) => habitExample(run, each)))),
  );
}

function showHabits(run, type) {
  const { measure, byType } = run.habits;
  const habits = new Map(byType).get(type);
  const loss = measure === "reward" ? "the value fell" : "success was expected to be further away";
  const scope = `${run.name}, in ${type ? `tasks of the type ${type}` : "all tasks"}`;
  let words = `The actions after which ${loss}, in ${scope}. Those that lose most often beyond their gains come first.`;
  if (!habits) words = `No step of ${scope} has a predicted value, so none can be said to lose any.`;
  else if (!habits.length) words = `No action of ${scope} loses more often than it gains.`;
  fill(
    byId("habit-list"),
    make("p", { class: "quiet" }, words, habits?.length > 0 && " A # is any number. The filters below choose the run and the type."),
    make("ol", { class: "charts" }, habits?.map((habit) => habitItem(run, habit))),
  );
}
