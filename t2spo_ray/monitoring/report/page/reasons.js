// Why a step got the advantage that it did, in words and with the numbers that training used.

const UNKNOWN_ADVANTAGES = {
  recomputed: "This round's file has no advantages, so these are recomputed from its outcomes and its credit.",
  not_stored: "This round's file has no advantages, and they cannot be recomputed.",
};

const hasEstimator = ({ run, round }) =>
  round.rule === "own" ? "estimator/history_rows" in run.metrics : round.algorithm.startsWith("t2spo");
const roundMetric = ({ run, round }, key) => metric(run, key, round.number);

/** The rows of history that a group was scored with, if that is known. */
function historyRows({ run, round }) {
  return round.number === 1 && !round.seeded ? 0 : metric(run, "estimator/history_rows", round.number - 1);
}

/** The key to the colours of a group's steps. */
function colourKey(group) {
  const { rule, algorithm, credit } = group.round;
  if (rule === "teacher") return "";
  const column = colouredBy(group);
  const key = (above, below) => [
    `Colour is a step's ${column === "stepPart" ? "own part of the advantage" : column}: `,
    make("span", { class: "key gain" }, "blue"),
    ` ${above}; `,
    make("span", { class: "key loss" }, "orange"),
    ` ${below}.`,
  ];
  if (column === "advantage") {
    const why = {
      outcome: ` ${algorithm} has no estimator and no step credit: it compares the episode's outcome with the group's.`,
      critic: " An advantage is GAE over the critic's values, standardized over the batch, so it is not split.",
    };
    return [key("above 0", "below 0"), why[rule]];
  }
  if (column === "credit" && !group.steps.credit.some(Boolean)) return "No step of this group has credit.";
  if (column === "credit" || rule === "distance") {
    if (credit.gamma === 1) return key("where the predicted distance to success fell", "where it rose");
    const above = `where the predicted distance is above ${credit.gamma} (credit.gamma) times the next one`;
    return [key(above, "where it is below"), " So a step can be blue though the distance rose."];
  }
  if (hasValues(group)) {
    return key("where it raised the value", "where it lowered it");
  }
  return key("above 0", "below 0");
}

/** The key to the shades of a group's tokens, if they have advantages of their own. */
const tokenKey = ({ steps }) =>
  steps.tokens && [
    " A token's shade is its own part of the advantage, such as a teacher's log-probability less the student's: ",
    make("span", { class: "token gain" }, "above 0"),
    " or ",
    make("span", { class: "token loss" }, "below 0"),
    ". Point at a token for its numbers.",
  ];

/** What the page cannot show of a group's numbers, and why. */
function caveats(group) {
  const unsolved = group.round.rule === "graph" && !hasValues(group);
  return [UNKNOWN_ADVANTAGES[group.advantages], unsolved && "This round's file does not have the states' values."];
}

/** Why a step has no credit, in one line; or nothing, where its sentence says all. */
function briefReason(step) {
  const { group } = step;
  if (group.round.rule === "graph") return hasValues(group) ? briefGraphReason(step) : "";
  if (group.round.rule === "value") {
    return step.credit ? "" : `no credit: ${valueCause(group)}`;
  }
  if (step.note === "tied") return "no credit: the algorithm gave 0";
  return hasEstimator(group) ? briefDistanceReason(step) : "";
}

/** A step's whole explanation, as a list of sentences. */
function fullReason(step) {
  const { group } = step;
  const { rule, algorithm } = group.round;
  // Since format 2, a user's algorithm may store a credit of its own in place of T2SPO's.
  const byFormula = rule !== "own" || group.advantages === "not_stored";
  return [
    known(step.outcomePart) && outcomeReason(step),
    rule === "graph" && hasValues(group) && graphReasons(step),
    rule === "value" && step.credit !== 0 && valueReason(step),
    rule === "gigpo" && known(step.stepPart) && gigpoReason(step),
    rule === "own" && known(step.stepPart) && `Step part ${signed(step.stepPart)}: what ${algorithm} added to GRPO's.`,
    rule === "critic" && "The advantage is GAE over the critic's values.",
    byFormula && step.credit !== 0 && !hasValues(group) && known(step.before) && distanceReason(step),
    rule === "critic" && step.credit !== 0 && `T2SPO's credit, ${signed(step.credit)}, joins the reward before GAE.`,
    rule !== "graph" && !hasEstimator(group) && `No credit from an estimator: ${algorithm} runs without one.`,
    caveats(group),
  ]
    .flat()
    .filter(Boolean);
}

function outcomeReason({ group, episode, outcomePart, malformed }) {
  const { feedback, penalty } = group.round;
  const scores = group.episodes.map((each) => each.score);
  const result = succeeded(episode) ? "succeeded" : "did not succeed";
  const compared =
    feedback === "score"
      ? `this episode scored ${number(episode.score)}, and the group's mean was ${number(mean(scores))}`
      : `this episode ${result}, and ${successes(group)} of the group's ${scores.length} did`;
  const penalized = malformed && penalty ? ` The malformed reply took ${penalty} from this step's reward.` : "";
  return `Outcome part ${signed(outcomePart)}: ${compared}.${penalized}`;
}

function gigpoReason(step) {
  const alike = stepsOf(step.group).filter((other) => other.observation === step.observation).length;
  const compared =
    alike > 1
      ? `GiGPO compares this step's discounted return among the group's ${alike} steps that had this observation`
      : "GiGPO adds nothing, since no other step of the group had this observation";
  return `Step part ${signed(step.stepPart)}: ${compared}${step.credit ? ", and the credit is added" : ""}.`;
}

// T2SPO's credit

function briefDistanceReason(step) {
  const { group, note } = step;
  const { credit, minSupport } = group.round;
  if (step.credit) return note === "clipped" ? `clipped at ${credit.clip}` : "";
  const rows = historyRows(group);
  if (note === "no_prediction" && !(rows >= minSupport)) {
    const had = known(rows) ? `${rows} of` : "under";
    return `no credit: too little history, with ${had} the ${minSupport} rows of estimator.min_support`;
  }
  if (note === "gated") return `no credit: ${gateCause(group)}`;
  if (note === "no_drop") return "no credit: the change in distance is only rounding";
  return `no credit: ${notes[note] ?? "it was 0"}`;
}

function gateCause(group) {
  const { weight, gate } = group.round.credit;
  if (!weight) return "credit.weight is 0";
  if (!gate) return "credit.gate is 0";
  const skill = roundMetric(group, "estimator/skill");
  if (!known(skill)) return "the gate is 0 until the estimator's skill is measured on a success";
  const labels = counted(roundMetric(group, "estimator/skill_labels"), "label");
  return `the gate is 0, as the estimator's skill over the step index is ${number(skill)} on ${labels}`;
}

function distanceReason(step) {
  const { weight, gamma, clip } = step.group.round.credit;
  const next = step.after;
  const drop = known(next)
    ? `${number(step.before, 4)} − ${gamma} × ${number(next, 4)} = ${signed(step.before - gamma * next)} steps`
    : "to the state after the cut-off, whose prediction is not stored";
  const gate = number(roundMetric(step.group, "estimator/gate"));
  return (
    `Credit ${signed(step.credit)}: the drop in predicted distance is ${drop}. Its asinh is divided by the batch's ` +
    `rms, clipped at ${clip}, and multiplied by the weight ${weight} and by the gate, ${gate}.`
  );
}

// Credit from predicted values

const needsHistory = ({ round }) =>
  `the estimator predicts once it has seen ${round.minSupport} states, with returns that differ`;

function valueCause(group) {
  if (!group.steps.prior) return needsHistory(group);
  if (group.steps.credit.some(Boolean)) return "all went as the estimator expected";
  return "no step of this group got any, as happens when all of a round's episodes tie";
}

function valueReason({ credit }) {
  return (
    `Step part ${signed(credit)}: this step's change in value, plus a fading share of the later steps' changes, each ` +
    `weighted by its state. It is scaled by the rms of such sums.`
  );
}

// Graph credit

/** Why a group's credit owes nothing to the estimator's values, if so. */
function priorCause(group) {
  if (!hasEstimator(group) || roundMetric(group, "estimator/trust")) return "";
  if (group.steps.prior) return "the estimator has not yet predicted new episodes better than a constant";
  return needsHistory(group);
}

function briefGraphReason(step) {
  const { group } = step;
  if (step.credit) return "";
  const peers = stepsFrom(group, step.source);
  let cause = "the action is worth what its state is";
  if (!group.steps.after.some(Boolean)) cause = "the group earned no reward";
  else if (peers.length === 1) cause = "no other step left this state";
  else if (peers.every((peer) => peer.action === step.action)) {
    cause = `all ${peers.length} steps from this state took this action`;
  }
  return `no credit: ${[cause, priorCause(group)].filter(Boolean).join("; ")}`;
}

function graphReasons({ group, credit, before, after, prior }) {
  const cause = priorCause(group);
  return [
    `Step part ${signed(credit)}: the value was ${number(before, 4)} before this action, and ` +
      `${number(after, 4)} with it. The difference is scaled by its usual size.`,
    known(prior) && `The estimator's prior for this state was ${number(prior)}.`,
    cause && `${cause[0].toUpperCase()}${cause.slice(1)}.`,
  ];
}
