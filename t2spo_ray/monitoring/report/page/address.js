// The page's state lives in its address, so that a reload, a copied link and Back all show the same thing.

/**
 * The state that the address names. `group` is ROUND.GROUP, and `step` is MEMBER.STEP. `hide` lists the runs that the
 * curves leave out, and `task` is a task that was looked for in a run that lacks it.
 */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const keys = ["run", "round", "type", "outcome", "group", "step", "task"];
  return { ...Object.fromEntries(keys.map((key) => [key, given.get(key) ?? ""])), hide: given.getAll("hide") };
}

/** Show a state, and make it a new entry of the browser's history. */
function go(state) {
  const pairs = Object.entries(state).flatMap(([key, values]) => [values].flat().map((value) => [key, value]));
  const hash = `#${new URLSearchParams(pairs.filter(([, value]) => value !== ""))}`;
  if (hash !== location.hash) history.pushState(null, "", hash);
  show();
}

/** Go to a step of the open group, or with no step to none. */
function goToStep(group, step) {
  go({ ...readAddress(), run: group.run.name, group: group.id, step: step?.id ?? "" });
}
