// The learning curves of each arm, and the legend that hides runs.

const FIRST_CHARTS = 4;

/** Each chart's title and metric. It leaves out an arm in which it equals `unless`, or is `optional` and always 0. */
const CURVES = [
  { title: "Held-out success", key: "eval/success", format: percent },
  { title: "Training success", key: "train/success", format: percent },
  { title: "KL to the teacher, in nats a token", key: "teacher/kl" },
  { title: "Held-out score, mean", key: "eval/score", unless: "eval/success" },
  { title: "Training score, mean", key: "train/score", unless: "train/success" },
  { title: "GRPO's outcome advantage, mean size", key: "policy/outcome_mean_abs" },
  { title: "Step credit, mean size", key: "credit/mean_abs", optional: true },
  { title: "Episode length, in steps", key: "train/episode_steps" },
  { title: "Steps with credit", key: "credit/share", format: percent, optional: true },
  { title: "Correlation of predicted values with returns", key: "estimator/correlation" },
  { title: "Gate on credit, 0 to 1", key: "estimator/gate" },
  {
    title: "Estimator error, in steps",
    key: "estimator/error",
    baseline: { key: "estimator/error_step_only", name: "from the step index alone" },
  },
  { title: "Critic's explained variance", key: "policy/explained_variance" },
  { title: "Entropy, in nats a token", key: "policy/entropy" },
  { title: "Malformed steps", key: "train/malformed", format: percent, optional: true },
  { title: "Replies that were cut off", key: "train/reply_cut", format: percent, optional: true },
  { title: "Training episodes that ended in an error", key: "train/errors", optional: true },
  { title: "Training episodes that could not be played", key: "train/set_aside", optional: true },
  { title: "Held-out episodes that ended in an error", key: "eval/errors", optional: true },
  { title: "Held-out episodes that could not be played", key: "eval/set_aside", optional: true },
  { title: "Inadmissible steps", key: "train/inadmissible", format: percent, optional: true },
];

/** A run's metric, as a map from round to value. */
function series(run, key) {
  const points = (run.metrics[key] ?? []).map((value, at) => [run.logged[at], value]);
  return new Map(points.filter(([, value]) => known(value)));
}

function saysSomething(run, { key, optional, unless }) {
  const values = run.metrics[key];
  return !(optional && !values.some(Boolean)) && `${values}` !== `${run.metrics[unless]}`;
}

/** The line of an arm: the mean of its runs' series, and with several runs a band from the lowest to the highest. */
function armLine(arm, seriesOf) {
  const all = arm.runs.map(seriesOf);
  const xs = distinct(all.flatMap((each) => [...each.keys()])).sort((a, b) => a - b);
  const samples = xs.map((x) => [x, all.map((each) => each.get(x)).filter(known)]);
  return {
    colour: arm.colour,
    points: samples.map(([x, values]) => [x, mean(values)]),
    band: all.length > 1 ? samples.map(([x, values]) => [x, lowest(values), highest(values)]) : undefined,
  };
}

const swatch = (arm) => make("span", { class: "swatch", style: `background: ${arm.colour}` });

/** A tooltip with each run's value and each arm's mean. `more(run)` may add words to a run's value. */
function valuesTip(heading, shownArms, valueOf, format, more = () => "") {
  const rows = shownArms.map((arm) => {
    const having = arm.runs.filter((run) => known(valueOf(run)));
    const title = [swatch(arm), make("b", {}, `${arm.name}, mean of ${having.length}`)];
    return [
      having.length > 1 && row(title, make("b", {}, format(mean(having.map(valueOf))))),
      having.map((run) => row([swatch(arm), run.name], format(valueOf(run)) + more(run))),
    ];
  });
  return make("table", {}, make("caption", {}, heading), rows);
}

/** The link from a curve to the held-out episodes behind it: those of the open run, if the curve has it. */
function heldOutLink(shownArms) {
  const having = shownArms.flatMap((arm) => arm.runs).filter((run) => roundsOf(run, "eval").length);
  const follow = () => {
    const { run, hide } = readAddress();
    go({ run: (having.find((each) => each.name === run) ?? having[0]).name, phase: "eval", hide });
    byId("filters").scrollIntoView();
  };
  return having.length > 0 && link({ run: having[0].name, phase: "eval" }, "episodes", follow);
}

/** The arms, each with those of its runs that pass a test. An arm with none is left out. */
function armsWith(passes) {
  return arms.map((arm) => ({ ...arm, runs: arm.runs.filter(passes) })).filter((arm) => arm.runs.length);
}

function metricChart(curve, visible) {
  const { title, key, baseline, format = number } = curve;
  // By arm, since leaving out a seed that is always 0 would raise its arm's mean.
  const having = armsWith((run) => visible(run) && run.metrics[key]?.some(known));
  const shown = having.filter((arm) => arm.runs.some((run) => saysSomething(run, curve)));
  if (!shown.length) return null;
  const lines = shown.map((arm) => armLine(arm, (run) => series(run, key)));
  for (const arm of baseline ? shown : []) {
    lines.push({ ...armLine(arm, (run) => series(run, baseline.key)), band: undefined, dashed: true });
  }
  const describe = (round) => {
    const more = (run) => (baseline ? `; ${format(metric(run, baseline.key, round))} ${baseline.name}` : "");
    return valuesTip(`round ${round}`, shown, (run) => metric(run, key, round), format, more);
  };
  const xLabel = baseline ? `round; dashed: ${baseline.name}` : "round";
  const caption = make("figcaption", {}, title, key.startsWith("eval/") && [" ", heldOutLink(shown)]);
  return make("figure", {}, caption, plot(lines, { name: title, xLabel, format, describe }));
}

function showCurves(hidden) {
  const visible = (run) => !hidden.includes(run.name);
  const charts = CURVES.map((curve) => metricChart(curve, visible)).filter(Boolean);
  const nothing = runs.some(visible) ? "No round is logged yet." : "Every run is hidden.";
  fill(byId("charts"), charts.length ? charts.slice(0, FIRST_CHARTS) : make("p", { class: "quiet" }, nothing));
  fill(byId("more-charts"), charts.slice(FIRST_CHARTS));
  byId("more").hidden = charts.length <= FIRST_CHARTS;
  for (const [box, names] of checkboxes) {
    box.checked = names.some((name) => !hidden.includes(name));
    box.indeterminate = box.checked && names.some((name) => hidden.includes(name));
  }
}

/** The legend's checkboxes, each with the names of the runs that it hides. */
const checkboxes = new Map();

function checkbox(ofRuns, label, ...children) {
  const names = ofRuns.map((run) => run.name);
  const change = ({ target }) => {
    const state = readAddress();
    go({ ...state, hide: [...state.hide.filter((name) => !names.includes(name)), ...(target.checked ? [] : names)] });
  };
  const box = make("input", { type: "checkbox", autocomplete: "off", "aria-label": label, change });
  checkboxes.set(box, names);
  return make("label", {}, box, children);
}

function showLegend() {
  const items = arms.map((arm) => {
    const seedsDiffer = distinct(arm.runs.map((run) => run.seed)).length === arm.runs.length;
    const boxes = arm.runs.map((run) => {
      const done = run.logged.at(-1) ?? 0;
      const label = seedsDiffer && arm.runs.length > 1 ? `seed ${run.seed}` : `${run.name}, seed ${run.seed}`;
      return checkbox([run], run.name, label, done < run.planned && ` (at round ${done} of ${run.planned})`);
    });
    const title = checkbox(arm.runs, `arm ${arm.name}`, swatch(arm), make("b", {}, arm.name), ` on ${arm.runs[0].env}`);
    return make("li", {}, title, boxes);
  });
  const banded = arms.some((arm) => arm.runs.length > 1);
  const note = "A line is the mean over an arm's seeds, and its band runs from the lowest to the highest.";
  fill(byId("arms"), items, banded && make("li", { class: "quiet" }, note));
}
