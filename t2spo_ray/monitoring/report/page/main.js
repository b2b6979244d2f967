// Drawing the page from its address.

/** What is drawn now. A part that would come out the same is left alone, so that it keeps its scroll position. */
const drawn = {};

function show() {
  const address = readAddress();
  const view = viewOf(address);
  const { state, run, group } = view;
  const step =
    group?.id === address.group
      ? withPartner(group)
          .flatMap(stepsOf)
          .find((each) => each.id === address.step)
      : undefined;
  const picked = group ? OUTCOMES.get(state.outcome).pick(group) : [];
  // The graph has every episode, so it can lead to a step of one that the outcome filter hides.
  const episodes = step && step.group === group ? distinct([...picked, step.episode]) : picked;
  const hidden = JSON.stringify(state.hide);
  const members = `${episodes.map((episode) => episode.member)}`;

  hideTip();
  byId("choice").close();
  if (hidden !== drawn.hidden) showCurves(state.hide);
  showFilters(view);
  if (run !== drawn.run || state.type !== drawn.type) showHabits(run, state.type);
  fill(byId("sampling"), samplingNote(view));
  fill(byId("notice"), missingNote(address, view));
  if (!group)
    fill(byId("group"), run.rounds.length ? "No episode in this page fits these filters." : "No episodes yet.");
  else if (group !== drawn.group || members !== drawn.members) showGroup(group, episodes);
  showStep(step, { scroll: hidden === (drawn.hidden ?? hidden) });
  Object.assign(drawn, { hidden, run, type: state.type, group, members });
}

byId("filters").addEventListener("change", changeFilter);
addEventListener("hashchange", show);
addEventListener("pointerdown", hideTip); // a finger never leaves a chart
showLegend();
show();
document.body.ariaBusy = false;
