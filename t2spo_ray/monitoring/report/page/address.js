// The page's state lives in its address, so that a reload, a copied link and Back all show the same thing.

/**
 * The state that the address names. `phase` is `train` or `eval`, `group` is ROUND.GROUP, and `step` is
 * ROUND.MEMBER.STEP. `hide` lists the runs that the curves leave out, and `task` is one that the run lacks.
 */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const keys = ["run", "phase", "round", "type", "outcome", "group", "step", "task"];
  return { ...Object.fromEntries(keys.map((key) => [key, given.get(key) ?? ""])), hide: given.getAll("hide") };
}

function hashOf(state) {
  const pairs = Object.entries(state).flatMap(([key, values]) => [values].flat().map((value) => [key, value]));
  return `#${new URLSearchParams(pairs.filter(([, value]) => value !== ""))}`;
}

/** Show a state, and make it a new entry of the browser's history. */
function go(state) {
  if (hashOf(state) !== location.hash) history.pushState(null, "", hashOf(state));
  show();
}

/** Go to a step of what is open, or with no step to none. */
function goToStep(step) {
  const { state, group } = viewOf(readAddress());
  go({ ...state, group: group.id, step: step?.id ?? "" });
}

/** A link to a state. A plain click calls `follow`, so that it can keep the filters or the hidden runs. */
function link(state, label, follow = () => go({ ...state, hide: readAddress().hide })) {
  const click = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    follow();
  };
  return make("a", { href: hashOf(state), click }, label);
}

function stepLink(step, label = stepName(step)) {
  const { run, round, id } = step.group;
  return link({ run: run.name, phase: round.phase, group: id, step: step.id }, label, () => goToStep(step));
}
