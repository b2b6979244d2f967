// What opens under a step: the terms of its advantage, what else was tried in its state, and what the model saw.

const LATER_SHOWN = 6;

/** A step's own part of the term "later steps" of an earlier one, for each step after that one. */
function laterTerms(step) {
  let factor = step.scale;
  return step.episode.steps.slice(step.index + 1).map((later) => {
    factor *= step.episode.steps[later.index - 1].gae_decay;
    return { later, value: factor * later.td_error };
  });
}

const termRow = (kind, label, value) =>
  make("tr", { class: kind }, make("th", {}, label), make("td", {}, signed(value, 4)));

/** The rows that add up to the term "later steps": its largest parts, and the rest as one. */
function laterRows(step) {
  const ranked = laterTerms(step).sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const rest = ranked.splice(LATER_SHOWN);
  return [
    ranked.map(({ later, value }) =>
      termRow("later", [stepLink(later, `step ${later.index}`), ` ${excerpt(later.action, 60)}`], value),
    ),
    rest.length > 0 && termRow("later", counted(rest.length, "other step"), sum(rest.map(({ value }) => value))),
  ];
}

function termTable(step) {
  const rows = step.terms.map(([place, value]) => {
    const name = step.group.texts[place];
    return [termRow("term", name, value), name === "later steps" && known(step.scale) && laterRows(step)];
  });
  return rows.length > 0 && make("table", { class: "terms" }, rows, termRow("total", "advantage", step.advantage));
}

/** What the file says of a step beside its terms. */
function facts(step) {
  const { group, episode, note } = step;
  const prediction = predictionOf(group);
  const [before, after] = [step[prediction?.before], prediction?.after(step)];
  const then = known(after) ? `, and ${number(after, 4)} with it` : "";
  const hasEstimator = known(metric(group.run, "estimator/history_rows", group.round.number));
  return [
    `This episode scored ${number(episode.score)}. Its group: ${resultOf(group).words}.`,
    known(before) && `The ${prediction.name}: ${number(before, 4)} before this step${then}.`,
    hasEstimator && note && (step.credit ? `Its credit was ${note}.` : `No credit: ${notes[note] ?? note}.`),
  ].map((text) => text && make("p", {}, text));
}

/** A table of steps, each with a link, its action and its advantage. */
function stepTable(caption, steps) {
  const cells = (step) => [
    make("span", { class: "text" }, excerpt(step.action, 60)),
    known(step.advantage) && signed(step.advantage),
  ];
  const rows = steps.map((step) => row(stepLink(step), ...cells(step)));
  const head = row("step", "action", known(steps[0].advantage) && "advantage");
  return make("table", { class: "steps" }, make("caption", {}, caption), make("thead", {}, head), rows);
}

/** The exact prompt, and the reply token by token. */
function modelView({ group, length, prompt, tokens, reply }) {
  if (!length) return make("p", {}, "This step has no token ids, as when the model is behind an API.");
  if (!prompt.length) {
    return make("p", {}, `To show this prompt, write the report where the tokenizer of ${group.run.model} is.`);
  }
  const text = prompt.map((place) => group.texts[place]).join("");
  const said = tokens?.map(([piece, chosen]) => make("span", { class: chosen ? "sampled" : "forced" }, piece));
  const use = isHeldOut(group) ? "sampled, and not trained on, as the task is held out" : "sampled and trained on";
  const key = [make("span", { class: "sampled" }, "Marked"), ` tokens were ${use}.`];
  const forced = tokens?.some(([, chosen]) => !chosen) && " The reply's other tokens were the only ones allowed.";
  return [
    make(
      "p",
      {},
      make("b", {}, "What the model saw: "),
      `a prompt of ${counted(length, "token")}, and then its reply. `,
      said && key,
      forced,
    ),
    make("div", { class: "text reply", id: "prompt" }, make("span", {}, text), said ?? reply),
  ];
}

function explanation(step) {
  const tried = stepsFrom(step.group, step.source);
  const why = !isHeldOut(step.group) && [
    termTable(step),
    facts(step),
    tried.length > 1 && stepTable("All steps from this state", tried),
    make("button", { type: "button", click: scrollToGraph }, "Show in the graph"),
  ];
  return make("div", { id: "explanation" }, why, modelView(step));
}
