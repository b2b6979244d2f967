// Drawing the page from its address.

/** What is drawn now. A part that would come out the same is left alone, so that it keeps its scroll position. */
const drawn = {};

function show() {
  const address = readAddress();
  const view = viewOf(address);
  const { state, run, group } = view;
  const step = group?.id === address.group ? stepsOf(group).find((each) => each.id === address.step) : undefined;
  const picked = group ? OUTCOMES.get(state.outcome).pick(group.episodes) : [];
  // The graph has every episode, so it can lead to a step of one that the outcome filter hides.
  const episodes = step && !picked.includes(step.episode) ? [...picked, step.episode] : picked;
  const hidden = JSON.stringify(state.hide);
  const members = `${episodes.map((episode) => episode.member)}`;

  hideTip();
  if (hidden !== drawn.hidden) showCurves(state.hide);
  showFilters(view);
  if (run !== drawn.run || state.type !== drawn.type) showHabits(run, state.type);
  fill(byId("sampling"), samplingNote(view));
  fill(byId("notice"), missingNote(address, view));
  const nothing = run.played.length ? "No episode in this page fits these filters." : "No episodes yet.";
  if (!group) fill(byId("group"), nothing);
  else if (group !== drawn.group || members !== drawn.members) showGroup(group, episodes);
  showStep(step, { scroll: hidden === (drawn.hidden ?? hidden) });
  Object.assign(drawn, { hidden, run, type: state.type, group, members });
}

byId("filters").addEventListener("change", changeFilter);
addEventListener("hashchange", show);
showLegend();
show();
