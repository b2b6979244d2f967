// A group's episodes side by side, each step with its advantage and the reason for it.

function episodeTitle(episode) {
  const score = episode.score === +succeeded(episode) ? "" : `, score ${number(episode.score)}`;
  return `Member ${episode.member}: ${ENDINGS[episode.ending]} after ${counted(episode.length, "step")}${score}`;
}

/** A step's advantage as the sum of its parts, or as much of that as is known. */
function stepNumbers({ advantage, outcomePart, stepPart, credit, group }) {
  if (!known(advantage)) return credit ? `credit ${signed(credit)}` : "advantage not known";
  const total = make("b", {}, `advantage ${signed(advantage)}`);
  if (!known(stepPart) || group.round.rule === "outcome") return total;
  return [total, " ", make("span", {}, `= outcome ${signed(outcomePart)}, step ${signed(stepPart)}`)];
}

/** A message of a conversation, under its speaker's name. */
function turn(role, ...children) {
  return make("div", { class: `turn ${role}` }, make("div", { class: "role" }, role), children);
}

/** Who gave the observation that followed a step, or with no step the first one. */
const speakerAfter = (step) => (step?.toolAnswers ? "tool" : "user");

function stepTexts({ group, episode, index, observation, reply, action, calls }) {
  const seen = make("div", { class: "text observation" }, observation);
  const said = make("div", { class: "text reply" }, reply);
  const done = calls.length
    ? calls.map((call) => make("div", { class: "text call" }, call))
    : !reply.includes(action) && make("div", { class: "text action" }, action);
  if (!group.conversation) return [seen, said, done];
  return [turn(speakerAfter(episode.steps[index - 1]), seen), turn("assistant", said, done)];
}

function stepItem(step, column, largest) {
  const click = () => goToStep(step.group, readAddress().step === step.id ? null : step);
  const marks = ["malformed", "inadmissible"].filter((name) => step[name]);
  const reason = briefReason(step);
  const strength = 7 + (25 * Math.abs(step[column])) / (largest || 1);
  return make(
    "li",
    { class: `step ${signClass(step[column])}`, "data-step": step.id, style: `--strength: ${strength}%` },
    make(
      "div",
      { class: "heading" },
      make("span", { class: "quiet" }, `step ${step.index}`, step.reward !== 0 && `, reward ${number(step.reward)}`),
      marks.map((name) => make("mark", {}, name)),
      make("button", { type: "button", "aria-expanded": false, click }, "why?"),
    ),
    stepTexts(step),
    make("div", { class: "numbers" }, stepNumbers(step)),
    reason && make("div", { class: "reason quiet" }, reason),
  );
}

/** The chart of an episode's predicted distances, on the scales of its whole group. */
function distancePlot(episode, group) {
  const points = episode.steps.filter((step) => known(step.distance)).map((step) => [step.index, step.distance]);
  if (!points.length) return null;
  if (succeeded(episode)) points.push([episode.length, 0]);
  return plot([{ points, colour: "var(--ink)" }], {
    name: "Predicted distance",
    xLabel: "step; height: predicted steps to success",
    height: 100,
    xCovers: group.episodes.map((each) => each.length),
    yCovers: group.steps.distance.filter(known),
    describe: (index) => `step ${index}: ${number(new Map(points).get(index))} steps to success`,
  });
}

function episodeCard(episode, group, column, largest) {
  const [system, end] = [group.system, episode.end].map((place) => group.texts[place]);
  const last = make("div", { class: "text end" }, end);
  const ending = group.conversation ? turn(speakerAfter(episode.steps.at(-1)), last) : last;
  return make(
    "article",
    {},
    make("h4", { class: episode.ending }, episodeTitle(episode)),
    distancePlot(episode, group),
    system && make("div", { class: "aside" }, turn("system", make("div", { class: "text" }, system))),
    make("ol", {}, episode.steps.map((step) => stepItem(step, column, largest))),
    end && make("div", { class: "aside" }, ending),
  );
}

/** Show a group, with these of its episodes. */
function showGroup(group, episodes) {
  const column = colouredBy(group);
  const largest = highest(stepsOf(group).map((step) => Math.abs(step[column])));
  const goal = group.texts[group.goal];
  const title = `Round ${group.round.number}, group ${group.number}: ${excerpt(goal || group.task)} `;
  const left = group.episodes.length - episodes.length;
  fill(
    byId("group"),
    make("h3", {}, title, goal && make("span", { class: "quiet" }, group.task)),
    make("p", { id: "key" }, colourKey(group), left > 0 && ` The outcome filter hides ${counted(left, "episode")}.`),
    caveats(group).map((text) => text && make("p", { class: "caveat" }, text)),
    graphSection(group),
    make("div", { id: "episodes" }, episodes.map((episode) => episodeCard(episode, group, column, largest))),
  );
}

/** A step's explanation, with links to the other steps that left its state. */
function explanation(step) {
  const link = (other) => {
    const attributes = { type: "button", "aria-label": stepName(other), click: () => goToStep(step.group, other) };
    const label = `${other.episode.member}:${other.index}`;
    return other === step ? make("b", {}, label) : make("button", attributes, label);
  };
  return make(
    "div",
    { id: "explanation" },
    fullReason(step).map((sentence) => make("p", {}, sentence)),
    actionTable(step.group, step.source, "member:step", (steps) => steps.map((other) => [link(other), " "])),
    make("button", { type: "button", click: scrollToGraph }, "Show in the graph"),
  );
}

/** Open a step's explanation, close any other, and bring the step into view. */
function showStep(step, { scroll }) {
  byId("explanation")?.remove();
  markInGraph(step);
  for (const item of document.querySelectorAll(".step")) {
    const chosen = item.dataset.step === step?.id;
    item.classList.toggle("chosen", chosen);
    item.querySelector("button").setAttribute("aria-expanded", chosen);
    if (!chosen) continue;
    item.append(explanation(step));
    if (scroll) item.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
}
