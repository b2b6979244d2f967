"use strict";
// Text from runs reaches the page only as text nodes, through `make`.
const { runs, notes } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#3b82e6", "#e8710a", "#19a27a", "#c9569b", "#9a7ce8", "#b59a00", "#2ab0c9", "#e0504a"];
const ENDINGS = { success: "success", failure: "failure", truncated: "cut off" };
const CURVES = [
  ["Held-out success", "eval/success"],
  ["Training success", "train/success"],
  ["Estimator error (dashed: constant)", "estimator/error", "estimator/error_constant"],
];
const colour = (index) => COLOURS[index % COLOURS.length];
const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "polyline", "polygon", "circle", "text", "title"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function ticks(top, count, least = 0) {
  const rough = (top || 1) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, [1, 2, 5, 10].find((factor) => factor * power >= rough) * power);
  return Array.from({ length: Math.ceil((top || 1) / step - 1e-9) + 1 }, (_, at) => +(at * step).toPrecision(6));
}

// A line has points [x, y], and may have a band of [x, low, high].
function plot(lines, { label, height = 170, top = 0, right = 0, percent = false }) {
  const all = lines.flatMap((line) => [...line.points, ...(line.band ?? [])]);
  const xs = ticks(highest([right, ...all.map((point) => point[0])]), 6, 1);
  const ys = ticks(highest([top, ...all.map((point) => point.at(-1))]), height / 40);
  const x = (value) => 38 + (250 * value) / xs.at(-1), y = (value) => height - 32 - ((height - 42) * value) / ys.at(-1);
  const path = (points) => points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ");
  const shown = (value) => (percent ? `${Math.round(100 * value)}%` : `${+value.toPrecision(3)}`);
  const svg = make("svg", { viewBox: `0 0 300 ${height}`, role: "img" });
  for (const at of ys) {
    svg.append(make("line", { x1: 38, x2: 288, y1: y(at), y2: y(at) }));
    svg.append(make("text", { x: 33, y: y(at) + 4, "text-anchor": "end" }, shown(at)));
  }
  for (const at of xs) svg.append(make("text", { x: x(at), y: height - 18, "text-anchor": "middle" }, at));
  svg.append(make("text", { x: 163, y: height - 4, "text-anchor": "middle" }, label));
  for (const { points, band, stroke, dashed, name } of lines) {
    if (band) {
      const edge = [...band, ...band.map(([at, , high]) => [at, high]).reverse()];
      svg.append(make("polygon", { points: path(edge), fill: stroke, opacity: 0.15 }));
    }
    svg.append(make("polyline", { points: path(points), stroke, "stroke-dasharray": dashed ? "4 3" : "none" }));
    for (const [a, b] of dashed || points.length > 60 ? [] : points) {
      svg.append(make("circle", { cx: x(a), cy: y(b), r: 2.2, fill: stroke }, make("title", {}, `${name}: ${shown(b)}`)));
    }
  }
  return svg;
}

function chart(title, lines, options) {
  const body = lines.some((line) => line.points.length) ? plot(lines, options) : make("p", { class: "quiet" }, "No data.");
  document.getElementById("charts").append(make("figure", {}, make("figcaption", {}, title), body));
}

function showCharts() {
  runs.forEach((run, index) => {
    const done = run.metrics.at(-1)?.round ?? 0;
    const about = make("span", { class: "quiet" }, ` ${run.about}; round ${done} of ${run.planned}`);
    document.getElementById("runs").append(make("li", {}, make("b", { style: `color: ${colour(index)}` }, run.name), about));
  });
  for (const [title, ...keys] of CURVES) {
    const lines = runs.flatMap((run, index) => keys.map((key, dashed) => {
      const points = run.metrics.filter((line) => key in line).map((line) => [line.round, line[key]]);
      return { points, stroke: colour(index), dashed, name: run.name };
    }));
    chart(title, lines, { label: "round", percent: keys[0].endsWith("success") });
  }
  const lines = runs.map(({ distances, name }, index) => ({
    points: distances.map(([left, , median]) => [left, median]),
    band: distances.map(([left, low, , high]) => [left, low, high]),
    stroke: colour(index),
    name,
  }));
  const most = highest(runs.map((run) => run.distances.at(-1)?.[0] ?? 0));
  if (most) lines.push({ points: [[0, 0], [most, most]], stroke: "gray", dashed: true });
  chart("Predicted distance, with 80% band", lines, { label: "true steps left, in successes" });
}

function stepItem([observation, reply, action, distance, credit, note], at, largest) {
  const strength = `--strength: ${8 + (37 * Math.abs(credit)) / largest}%`;
  const said = credit ? `credit ${credit > 0 ? "+" : ""}${credit}${note ? `, ${notes[note]}` : ""}` : `no credit: ${notes[note]}`;
  return make("li", credit ? { class: credit > 0 ? "gain" : "loss", style: strength } : {},
    make("div", { class: "text observation" }, observation),
    make("div", { class: "text reply" }, reply.includes(action) ? reply : `${reply}\n→ ${action}`),
    make("div", { class: "numbers" },
      make("span", {}, `step ${at}${distance === null ? "" : ` · distance ${distance}`}`),
      make(credit ? "b" : "i", {}, said)));
}

function episodeCard(episode, group) {
  const steps = group.episodes.flatMap((each) => each.steps), length = episode.steps.length;
  const points = episode.steps.map((step, at) => [at, step[3]]).filter(([, distance]) => distance !== null);
  if (points.length && episode.ending === "success") points.push([length, 0]);
  const scale = { top: highest(steps.map((step) => step[3])), right: highest(group.episodes.map((each) => each.steps.length)) };
  const line = { points, stroke: colour(+form.run.value), name: "distance" };
  const largest = highest(steps.map((step) => Math.abs(step[4])));
  const score = [0, 1].includes(episode.score) ? "" : `, score ${episode.score.toFixed(2)}`;
  return make("article", {},
    make("h3", {}, `${ENDINGS[episode.ending]} after ${length} step${length > 1 ? "s" : ""}${score}`),
    points.length ? plot([line], { label: "predicted distance, by step", height: 105, ...scale }) : "",
    make("ul", {}, ...episode.steps.map((step, at) => stepItem(step, at, largest))),
    make("p", { class: "text quiet" }, episode.end));
}

const form = document.getElementById("filters").elements;

function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => make("option", { value }, text)));
  if (options.some(([value]) => `${value}` === chosen)) select.value = chosen;
}

function showEpisodes() {
  const run = runs[form.run.value];
  const choices = (key) => [["", "any"], ...[...new Set(run.groups.map((group) => group[key]))].filter(Boolean).map((each) => [each, each])];
  offer(form.round, choices("round"));
  offer(form.type, choices("type").sort());
  const wanted = (episode) => ["", episode.ending].includes(form.ending.value);
  const fits = (group) => ["round", "type"].every((key) => ["", `${group[key]}`].includes(form[key].value));
  const found = [...run.groups.entries()].filter(([, group]) => fits(group) && group.episodes.some(wanted));
  const won = (group) => group.episodes.filter((episode) => episode.ending === "success").length;
  found.sort(([, a], [, b]) => b.round - a.round);
  offer(form.group, found.map(([at, group]) => [at, `round ${group.round}, won ${won(group)} of ${group.episodes.length}: ${group.task}`]));
  document.getElementById("sampling").textContent = run.groups.length ? `Shown here: ${run.sampling}.` : "";
  const group = run.groups[form.group.value];
  const cards = group?.episodes.filter(wanted).map((episode) => episodeCard(episode, group));
  document.getElementById("episodes").replaceChildren(...(cards ?? [run.groups.length ? "No episode fits these filters." : "No episodes yet."]));
}

showCharts();
offer(form.run, runs.map((run, index) => [index, run.name]));
offer(form.ending, [["", "any"], ...Object.entries(ENDINGS)]);
document.getElementById("filters").addEventListener("change", showEpisodes);
showEpisodes();
