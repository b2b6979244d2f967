// A group's episodes side by side, each step with its advantage and the reason for it.

const MARKS = { malformed: "malformed", inadmissible: "inadmissible", cut: "reply cut off" };

function episodeTitle({ member, ending, length, score, overflowed }) {
  const why = overflowed ? ", as its next prompt was too long" : "";
  return `Member ${member}: ${ENDINGS[ending]} after ${counted(length, "step")}${why}, score ${number(score)}`;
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

/** A reply's token, shaded by its own part of the advantage. The scale is fixed, so that groups can be compared. */
function shadedToken([text, own], ofStep) {
  const title = `advantage ${signed(ofStep + own)} = step ${signed(ofStep)}, token ${signed(own)}`;
  const style = `--strength: ${Math.round(45 * Math.tanh(Math.abs(own) / 2))}%`;
  return make("span", { class: `token ${signClass(own)}`, style, title }, text);
}

function stepTexts({ group, episode, index, observation, reply, action, calls, tokens, advantage }) {
  const seen = make("div", { class: "text observation" }, observation);
  const said = make("div", { class: "text reply" }, tokens?.map((each) => shadedToken(each, advantage)) ?? reply);
  const done = calls.length
    ? calls.map((call) => make("div", { class: "text call" }, call))
    : !reply.includes(action) && make("div", { class: "text action" }, action);
  if (!group.conversation) return [seen, said, done];
  return [turn(speakerAfter(episode.steps[index - 1]), seen), turn("assistant", said, done)];
}

function stepItem(step, column, largest) {
  const click = () => goToStep(step.group, readAddress().step === step.id ? null : step);
  const marks = Object.keys(MARKS).filter((name) => step[name]);
  const reason = briefReason(step);
  const strength = 7 + (25 * Math.abs(step[column])) / (largest || 1);
  return make(
    "li",
    { class: `step ${signClass(step[column])}`, "data-step": step.id, style: `--strength: ${strength}%` },
    make(
      "div",
      { class: "heading" },
      make("span", { class: "quiet" }, `step ${step.index}, reward ${number(step.reward)}`),
      marks.map((name) => make("mark", {}, MARKS[name])),
      make("button", { type: "button", "aria-expanded": false, click }, "why?"),
    ),
    stepTexts(step),
    make("p", { class: "sentence" }, step.sentence),
    make("div", { class: "numbers quiet" }, stepNumbers(step)),
    reason && make("div", { class: "reason quiet" }, reason),
  );
}

function episodeCard(episode, group, column, largest) {
  const [system, end, error] = [group.system, episode.end, episode.error].map((place) => group.texts[place]);
  const last = make("div", { class: "text end" }, end);
  const ending = group.conversation ? turn(speakerAfter(episode.steps.at(-1)), last) : last;
  return make(
    "article",
    {},
    make("h4", { class: episode.ending }, episodeTitle(episode)),
    system && make("div", { class: "aside" }, turn("system", make("div", { class: "text" }, system))),
    make("ol", {}, episode.steps.map((step) => stepItem(step, column, largest))),
    end && make("div", { class: "aside" }, ending),
    error && trouble("It raised this after the last reply, which makes the episode a failure:", error),
  );
}

const trouble = (words, text) =>
  make("div", { class: "aside" }, make("mark", {}, "error"), ` ${words}`, make("div", { class: "text reply fault" }, text));

function faultCard({ member, fault }) {
  const title = make("h4", {}, `Member ${member}: could not be played`);
  return make("article", {}, title, trouble("This was not the policy's doing, so nothing was trained on:", fault));
}

/** Words on each group of a round of which no episode could be played. */
function lostGroups({ faults, tasks }) {
  const lost = Map.groupBy(faults.filter(({ task }) => !tasks.includes(task)), ({ group }) => group);
  return [...lost].map(([group, [{ task, fault }]]) => `Group ${group} of this round, ${task}, could not be played: ${fault}`);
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
    make("p", { id: "key" }, colourKey(group), tokenKey(group), left > 0 && ` The outcome filter hides ${counted(left, "episode")}.`),
    [...caveats(group), ...lostGroups(group.round)].map((text) => text && make("p", { class: "caveat" }, text)),
    valueChart(group),
    graphSection(group),
    make(
      "div",
      { id: "episodes" },
      episodes.map((episode) => episodeCard(episode, group, column, largest)),
      group.round.faults.filter((fault) => fault.group === group.number).map(faultCard),
    ),
  );
}

/** A step's explanation, with links to the other steps that left its state. */
function explanation(step) {
  const link = (other) => {
    const attributes = { type: "button", "aria-label": stepName(other), click: () => goToStep(step.group, other) };
    const label = `${other.episode.member}:${other.index} ${ENDINGS[other.episode.ending]}`;
    return other === step ? make("b", {}, label) : make("button", attributes, label);
  };
  return make(
    "div",
    { id: "explanation" },
    fullReason(step).map((sentence) => make("p", {}, sentence)),
    actionTable(step.group, step.source, "member:step", (steps) => steps.map((other) => make("div", {}, link(other)))),
    make("button", { type: "button", click: scrollToGraph }, "Show in the graph"),
  );
}

/** Open a step's explanation, close any other, and bring the step into view. */
function showStep(step, { scroll }) {
  byId("explanation")?.remove();
  markInGraph(step);
  for (const stroke of document.querySelectorAll("[data-stroke]")) {
    stroke.classList.toggle("opened", stroke.dataset.stroke === step?.id);
  }
  for (const item of document.querySelectorAll(".step")) {
    const chosen = item.dataset.step === step?.id;
    item.classList.toggle("chosen", chosen);
    item.querySelector("button").setAttribute("aria-expanded", chosen);
    if (!chosen) continue;
    item.append(explanation(step));
    if (!scroll) continue;
    item.scrollIntoView({ block: "nearest", inline: "nearest" });
    item.querySelector("button").focus({ preventScroll: true });
  }
}
