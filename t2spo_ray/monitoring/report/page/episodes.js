// A group's episodes side by side, each step with its advantage.

function episodeTitle({ member, ending, steps, score, overflowed }) {
  const why = overflowed ? ", as its next prompt was too long" : "";
  return `member ${member}: ${ENDINGS[ending]} after ${counted(steps.length, "step")}${why}, score ${number(score)}`;
}

/** A reply's token, shaded by its own part of the advantage. The scale is fixed, so that groups can be compared. */
function shadedToken([text, , own], ofStep) {
  const title = `advantage ${signed(ofStep + own)} = step ${signed(ofStep)}, token ${signed(own)}`;
  const style = `--strength: ${Math.round(45 * Math.tanh(Math.abs(own) / 2))}%`;
  return make("span", { class: `token ${signClass(own)}`, style, title }, text);
}

const imagesOf = (group, places) =>
  places.map((at) => make("img", { src: group.images[at], alt: "What the environment showed" }));

const hasTokenAdvantages = (step) => step.tokens?.some(([, , own]) => own);

function stepItem(step, largest) {
  const { observation, reply, action, advantage, credit } = step;
  const click = () => goToStep(readAddress().step === step.id ? null : step);
  const strength = 7 + (25 * Math.abs(advantage ?? 0)) / (largest || 1);
  return make(
    "li",
    { class: `step ${signClass(advantage)}`, "data-step": step.id, style: `--strength: ${strength}%` },
    make(
      "div",
      { class: "heading" },
      make(
        "span",
        { class: "quiet" },
        `step ${step.index}, reward ${number(step.reward)}`,
        credit ? `, credit ${signed(credit)}` : "",
      ),
      step.marks.map((name) => make("mark", {}, name)),
      make("button", { type: "button", "aria-expanded": false, click }, isHeldOut(step.group) ? "prompt" : "why?"),
    ),
    imagesOf(step.group, step.images),
    make("div", { class: "text observation" }, observation),
    make(
      "div",
      { class: "text reply" },
      hasTokenAdvantages(step) ? step.tokens.map((each) => shadedToken(each, advantage)) : reply,
    ),
    !reply.includes(action) && make("div", { class: "text action" }, action),
    make("p", { class: "sentence" }, step.sentence),
  );
}

const trouble = (words, text) =>
  make(
    "div",
    { class: "aside" },
    make("mark", {}, "error"),
    ` ${words}`,
    make("div", { class: "text reply fault" }, text),
  );

/** The cards of a group's episodes, those that could not be played included, each with its member's number. */
function cardsOf(group, episodes) {
  const largest = highest(stepsOf(group).map((step) => Math.abs(step.advantage ?? 0)));
  const card = ({ member, ending = "" }, title, ...content) => ({
    member,
    node: make("article", {}, make("h4", { class: ending }, `Round ${group.round.number}, ${title}`), content),
  });
  const played = episodes.map((episode) => {
    const [end, error] = [group.texts[episode.end], group.texts[episode.error]];
    return card(
      episode,
      episodeTitle(episode),
      make(
        "ol",
        {},
        episode.steps.map((step) => stepItem(step, largest)),
      ),
      (end || episode.images.length > 0) &&
        make("div", { class: "aside text end" }, imagesOf(group, episode.images), end),
      error && trouble("It raised this after the last reply, which makes the episode a failure:", error),
    );
  });
  const fate = isHeldOut(group)
    ? "It counts as a failure:"
    : "This was not the policy's doing, so nothing was trained on:";
  const lost = group.faults.map((each) =>
    card(each, `member ${each.member}: could not be played`, trouble(fate, each.fault)),
  );
  return [...played, ...lost];
}

/** The key to the colours of a training group, and what its file cannot explain. */
function colourKey(group) {
  const steps = stepsOf(group);
  const signs = (kind) => [
    make("span", { class: `${kind} gain` }, "above 0"),
    " or ",
    make("span", { class: `${kind} loss` }, "below 0"),
  ];
  if (!steps.length) return "";
  if (!steps.some((step) => known(step.advantage)))
    return "This round's file has no advantages, so no step has a colour.";
  return [
    ["A step's colour is its advantage: ", signs("key"), "."],
    steps.some(hasTokenAdvantages) && [
      " A token's shade is what it adds to that: ",
      signs("token"),
      ". Point at it for the numbers.",
    ],
    steps.some((step) => step.credit) &&
      !steps.some((step) => step.terms.length) &&
      " This round's file does not have the advantages' terms.",
  ];
}

/** Words on the evaluation that a held-out group is compared with. */
function comparison(group) {
  const both = withPartner(group);
  const other = otherEvaluation(group.run, group.round);
  const results = both.map((each) => `Round ${each.round.number}: ${resultOf(each).words}.`).join(" ");
  return [results, other && !both[1] && ` This page does not have the task in round ${other.number}.`];
}

/** Show a group, with these of its episodes. A held-out one stands beside the same member of the other evaluation. */
function showGroup(group, episodes) {
  const isShown = ({ member }) => !group.episodes.some((own) => own.member === member && !episodes.includes(own));
  const cards = withPartner(group).flatMap((each) =>
    cardsOf(each, each === group ? episodes : each.episodes.filter(isShown)),
  );
  if (isHeldOut(group)) cards.sort((a, b) => a.member - b.member);
  const place = isHeldOut(group) ? "Held-out task" : `Round ${group.round.number}, group ${group.number}`;
  const left = group.episodes.length - episodes.length;
  fill(
    byId("group"),
    make(
      "h3",
      {},
      `${place}: ${excerpt(group.goal || group.task)} `,
      group.goal && make("span", { class: "quiet" }, group.task),
    ),
    make(
      "p",
      { id: "key" },
      (isHeldOut(group) ? comparison : colourKey)(group),
      left > 0 && ` The outcome filter hides ${counted(left, "episode")}.`,
    ),
    !isHeldOut(group) && group.episodes.length > 0 && [valueChart(group), graphSection(group)],
    make(
      "div",
      { id: "episodes" },
      cards.map((card) => card.node),
    ),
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
    byId("prompt")?.scrollTo(0, byId("prompt").scrollHeight);
    if (!scroll) continue;
    item.scrollIntoView({ block: "nearest", inline: "nearest" });
    item.querySelector("button").focus({ preventScroll: true });
  }
}
