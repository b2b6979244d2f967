"""The report, in headless Chromium."""

import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import AutoConfig
from typer.testing import CliRunner

from t2spo_ray.cli.commands import app
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.monitoring import report
from t2spo_ray.monitoring.episode_table import COLUMNS, sample_rows
from t2spo_ray.monitoring.report.stored import StoredRun
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Reply
from tests import chats
from tests.commands import ROOT
from tests.reports import WORDS, acting, configured, record, walks
from tests.shops import item, shop_files, write

pytestmark = pytest.mark.slow

HOSTILE = "</script><script>document.title='run'</script><!--<script><img src=x onerror=alert(1)> {{ 1 }} &amp; \u2028"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WON = acting(["on", "on"], "success", "abc")
CUT = acting(["wait", "back"], "truncated", "aad")
LOST = acting(["jump"], "failure", "ae")
CONTRAST = """nodes => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((each) => ((each / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const ratios = nodes.map((node) => luminance(getComputedStyle(node).color) / luminance(behind(node)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """A page that may raise no error, log nothing and ask for nothing but HTML files."""
    page, troubles = browser.new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: re.fullmatch(r"file:.*\.html", request.url) or troubles.append(request.url))
    yield page
    page.close()
    assert not troubles


@pytest.fixture
def opened(page):
    def open(*runs, at=""):
        page.goto(f"{Path(report.write_report([str(run) for run in runs])).as_uri()}#{at}")

    return open


def play(*arguments, **options):
    """An episode on a scripted engine. It needs a thread, since playwright has this one's event loop."""
    with ThreadPoolExecutor() as pool:
        (episode,), _ = pool.submit(chats.play, *arguments, **options).result()
    return episode


def choose(page, **filters):
    for name, value in filters.items():
        page.select_option(f"[name={name}]", value)


def chosen(page):
    """What the controls say, and what is shown under them."""
    return [each.input_value() for each in page.locator("select").all()], page.locator("#group").inner_text()


def why(page, step):
    """Open the explanation of a step, given as MEMBER.STEP, and return all that the step then says."""
    (found := page.locator(f'[data-step="{step}"]')).get_by_role("button", name="why?").click()
    return found.inner_text()


def numbers(texts, name):
    """The number after `name` in each text."""
    return [float(re.search(rf"{name} ([-+.\de]*\d)", text.replace("\u2212", "-"))[1]) for text in texts]


def shown(page, name):
    return numbers(page.locator(".numbers").all_inner_texts(), name)


def to_three_digits(values):
    return pytest.approx([*values], rel=6e-3, abs=1e-8)


def point_at(page, title, share):
    """Point at a chart, this far along its x axis."""
    (chart := page.locator("figure", has_text=title).locator("svg")).scroll_into_view_if_needed()
    box = chart.bounding_box()
    page.mouse.move(box["x"] + box["width"] * (42 + 246 * share) / 300, box["y"] + 40)
    return page.locator("#tip")


def test_text_stays_text_and_bad_replies_are_marked(page, opened, tmp_path):
    bad = acting([HOSTILE, "on"], "truncated", [HOSTILE, "b", HOSTILE + "!"], malformed=[0])
    bad = replace(bad, steps=[bad.steps[0], replace(bad.steps[1], admissible=False)], goal=HOSTILE, task_type=HOSTILE)
    record(folder := tmp_path / "<i>&amp;", configured("graph"), [[[bad, WON]]], lambda **_: HOSTILE)
    RunFolder(folder).store.append("metrics.jsonl", b'{"round": ')  # the run is in progress
    opened(folder)
    page.locator(".state").first.hover()
    expect(page.locator("#tip .text")).to_have_text(HOSTILE)
    assert "took 0.1 from this step's reward" in why(page, "0.0")
    assert page.title() == "<i>&amp; · t2spo"
    assert (page.locator("script").count(), page.locator("img, i").count()) == (3, 0)
    assert page.locator(".observation").first.text_content() == HOSTILE
    assert page.locator(".reply").first.text_content() == f"<action>{HOSTILE}</action>"
    marks = [step.locator("mark").all_inner_texts() for step in page.locator(".step").all()]
    assert marks == [["malformed"], ["inadmissible"], [], []]
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.locator(".step :is(div, span, mark), .quiet, .key, h4").evaluate_all(CONTRAST) >= 4.5


def test_the_address_keeps_the_view_through_reload_and_back(page, opened, tmp_path):
    heat = [replace(each, task_type="heat") for each in (CUT, WON)]
    for name in "ab":
        record(tmp_path / name, configured("grpo"), [[[LOST, LOST], heat, heat]] * 3)
    opened(tmp_path / "a", tmp_path / "b")
    choose(page, run="b", round="2", type="heat", outcome="failure")
    earlier = chosen(page)
    choose(page, group="2.2")
    why(page, "0.1")
    page.get_by_label("a", exact=True).uncheck()
    view, address = chosen(page), page.url
    assert view[0] == ["b", "2", "heat", "failure", "2.2"]
    assert "Round 2, group 2" in view[1] and "Member 1" not in view[1] and "Outcome part" in view[1]

    page.reload()
    assert chosen(page) == view
    expect(page.get_by_label("a", exact=True)).not_to_be_checked()
    (other := tmp_path / "other.html").write_text("Another page.")
    page.goto(other.as_uri())
    page.go_back()
    assert chosen(page) == view
    for _ in range(3):
        page.go_back()
    expect(page.locator("h3")).to_contain_text("Round 2, group 1")
    assert chosen(page) == earlier
    page.goto(address)
    expect(page.locator("#explanation")).to_be_visible()
    assert chosen(page) == view


def test_an_address_that_names_what_is_not_there_says_so(page, opened, tmp_path):
    record(tmp_path / "a", configured("grpo"), [[[WON]]])
    record(tmp_path / "new", configured("grpo"), [])
    opened(tmp_path / "a", tmp_path / "new", at="group=1.7&outcome=constructor&round=x&step=9")
    expect(page.locator("#notice")).to_contain_text("group 7 of round 1, which is not among the groups here")
    expect(page.locator("article")).to_have_count(1)
    choose(page, outcome="mixed")
    expect(page.locator("#group")).to_have_text("No episode in this page fits these filters.")
    choose(page, run="new")
    expect(page.locator("#group")).to_have_text("No episodes yet.")


def test_nine_runs_are_arms_with_bands_and_each_can_be_hidden(page, opened, tmp_path):
    for at, name in enumerate(["grpo"] * 3 + ["gigpo"] * 3 + ["graph"] * 3):
        played = [[[WON] * at + [LOST] * (10 - at)]] * 2
        record(tmp_path / f"run-{at}", configured(name, f"run.seed={at % 3}"), played)
    opened(*sorted(tmp_path.iterdir()))
    chart = page.locator("figure", has_text="Training success")
    assert (chart.locator("polyline").count(), chart.locator("polygon").count()) == (3, 3)
    rows = point_at(page, "Training success", 1).locator("tr").all_inner_texts()
    assert rows[:5] == ["grpo, mean of 3\t10%", "run-0\t0%", "run-1\t10%", "run-2\t20%", "gigpo, mean of 3\t40%"]
    page.get_by_label("run-0", exact=True).uncheck()
    page.get_by_label("arm gigpo").uncheck()
    expect(chart.locator("polyline")).to_have_count(2)
    rows = point_at(page, "Training success", 1).locator("tr").all_inner_texts()
    assert rows[:4] == ["grpo, mean of 2\t15%", "run-1\t10%", "run-2\t20%", "graph, mean of 3\t70%"]


def test_a_seed_that_never_got_credit_counts_in_its_arms_mean(page, opened, tmp_path):
    for seed, group in enumerate([[WON, LOST], [LOST, LOST]]):
        record(tmp_path / str(seed), configured("graph", f"run.seed={seed}"), [[group]])
    opened(*sorted(tmp_path.iterdir()))
    rows = point_at(page, "Step credit", 1).locator("tr").all_inner_texts()
    assert rows == ["graph, mean of 2\t1.67", "0\t3.33", "1\t0"]


def test_no_two_arms_have_one_colour(page, opened, tmp_path):
    for at in range(12):
        (run := RunFolder(tmp_path / str(at))).describe(configured("grpo", f"learner.lr={at + 1}"), {})
        run.append_metrics({"round": 1, "train/success": at / 12})
    opened(*tmp_path.iterdir())
    assert len({*page.locator("polyline").evaluate_all("all => all.map(line => getComputedStyle(line).stroke)")}) == 12


def test_mixed_puts_a_success_beside_a_failure_and_a_cut_off_counts_as_one(page, opened, tmp_path):
    record(tmp_path, configured("grpo"), [[[WON] * 4, [CUT, CUT, CUT, WON], [CUT] * 4]])
    opened(tmp_path)
    choose(page, outcome="mixed")
    expect(page.locator("[name=group] option")).to_have_text(["round 1, group 1, won 1 of 4: task 1-1"])
    won, cut, *_ = titles = page.locator("h4").all()
    assert (won.inner_text(), cut.inner_text()) == (
        "Member 3: success after 2 steps, score 1",
        "Member 0: cut off after 2 steps, score 0",
    )
    assert len(titles) == 4 and won.bounding_box()["y"] == cut.bounding_box()["y"]
    choose(page, outcome="failure")
    expect(page.locator("[name=group] option")).to_have_count(2)
    expect(page.locator("#key")).to_contain_text("The outcome filter hides 1 episode.")


def test_another_run_opens_at_the_same_task_where_it_has_it(page, opened, tmp_path):
    orders = {"a": ["wx", "yz"], "b": ["zy", "xw"], "c": ["pq", "rs"]}
    for name, order in orders.items():
        played = [[[WON], [WON]]] * 2
        record(tmp_path / name, configured("grpo"), played, lambda round, group, order=order: order[round - 1][group])
    opened(*(tmp_path / name for name in orders), at="run=a&round=2&group=2.1")
    choose(page, run="c")
    expect(page.locator("#notice")).to_have_text("This page has no group of the task z from c.")
    choose(page, run="b")
    expect(page.locator("h3")).to_have_text(re.compile("Round 1, group 0: .* z$"))
    expect(page.locator("#notice")).to_be_empty()


def test_150_rounds_are_sampled_and_the_page_tells_how_to_get_a_whole_one(page, opened, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TEXT_BUDGET", 20_000)
    monkeypatch.chdir(tmp_path)
    ((batch, _),) = record(folder := tmp_path / "a long run", configured("grpo"), [[[WON, CUT]] * 3])
    run = RunFolder(folder)
    for round in range(2, 151):
        run.store.write(run.episodes("train", round), run.episode_file("train", 1)[0])
        run.append_metrics({"round": round, "train/success": round / 200})
    opened(folder)
    expect(point_at(page, "Training success", 97 / 150)).to_have_text("round 97a long run48.5%")
    page.locator("figure svg").first.press("ArrowLeft")
    expect(page.locator("#tip caption")).to_have_text("round 96")
    note = page.locator("#sampling")
    expect(note).to_contain_text(re.compile("a sample: .* 150 rounds. Of round 150 it has the first 1 of 3 groups"))
    choose(page, round="2")
    expect(note).to_contain_text("It has nothing of round 2")

    _, *command = shlex.split(note.locator("code").inner_text())
    page.goto((tmp_path / CliRunner().invoke(app, command, catch_exceptions=False).stdout.strip()).as_uri())
    expect(page.locator("[name=group] option")).to_have_count(3)
    expect(note.locator("code")).to_have_count(0)
    assert page.locator("article").count() * 3 == len(batch.episodes)


def test_a_step_without_t2spos_credit_gives_the_cause_with_its_numbers(page, opened, tmp_path):
    same = acting(["on", "on"], "success", ["red", "red green", "end"])
    record(tmp_path / "a", configured("t2spo"), [[[same, CUT]] * 2] * 2 + [[[CUT]], [[same, CUT, LOST]]])
    record(tmp_path / "b", configured("t2spo", "credit.weight=0"), walks(2))
    opened(tmp_path / "a", tmp_path / "b", at="round=2")
    reasons = page.locator(".reason")
    expect(reasons.first).to_have_text("no credit: too little history, with 4 of the 8 rows of estimator.min_support")
    choose(page, round="4")
    gated, _, unchanged, cut_off, failed = reasons.all_inner_texts()
    assert gated == "no credit: the gate is 0, as the estimator's skill over the step index is 0 on 2 labels"
    assert [unchanged, cut_off, failed] == [
        "no credit: the observation did not change",
        "no credit: the step limit ended the episode here",
        "no credit: the episode failed here",
    ]
    choose(page, run="b", round="2")
    assert "no credit: credit.weight is 0" in reasons.all_inner_texts()


def test_a_grpo_run_shows_its_advantages_and_nothing_of_an_estimator(page, opened, tmp_path):
    ((_, trained),) = record(tmp_path, configured("grpo"), [[[WON, CUT, LOST]]])
    opened(tmp_path)
    assert shown(page, "advantage") == to_three_digits(trained.per_step)
    assert page.locator(".step.gain").count() == 2 and page.locator(".step.loss").count() == 3
    expect(page.locator("#key")).to_contain_text("Colour is a step's advantage: blue above 0")
    assert page.locator("figcaption").all_text_contents() == [
        "Training success",
        "GRPO's outcome advantage, mean size",
        "Episode length, in steps",
    ]
    assert "the group's mean was 0.333" in (said := why(page, "0.0")) and "grpo runs without one" in said


@pytest.mark.parametrize(("gamma", "key"), [(1, "distance to success fell"), (0.5, "above 0.5 (credit.gamma) times")])
def test_the_key_is_true_of_the_colours(page, opened, tmp_path, gamma, key):
    config = configured("t2spo", "credit.gate_by=constant", f"credit.gamma={gamma}")
    seen = [f"You see {' '.join(WORDS[:room])}." for room in (0, 1, 2, 3, 2, 1, 2, 3, 4, 5)]
    record(tmp_path, config, [*walks(2), [[acting(["go"] * 9, "success", seen)]]])
    opened(tmp_path)
    expect(page.locator("#key")).to_contain_text(key)
    said = page.locator(".sentence").all_inner_texts()
    here, there = np.array(numbers(said, "expected")), np.array(numbers(said, "this step, and"))
    blue = ["gain" in step.get_attribute("class") for step in page.locator(".step").all()]
    assert blue == (here > gamma * there).tolist()
    assert (there > here).any() and (blue & (there > here)).any() == (gamma < 1)


def test_the_graph_has_trainings_values_and_leads_to_the_step(page, opened, tmp_path):
    config = configured("t2spo-graph")
    batch, trained = record(tmp_path, config, walks(6, groups=3) + walks(1, groups=1, seed=1))[-1]
    outcome, prior = outcome_advantage(batch.episodes, config.algorithm), batch.estimates.prior
    assert prior.trust == 1
    opened(tmp_path)
    assert shown(page, "outcome") == to_three_digits(outcome)
    assert shown(page, "step") == to_three_digits(trained.credit)
    assert numbers([why(page, "0.0")], "prior for this state was")[0] == pytest.approx(prior.before[0], abs=6e-3)
    assert float(page.locator(".state").first.text_content()) == pytest.approx(trained.state_values[0], abs=6e-4)

    choose(page, outcome="failure")
    page.locator(".ending.success").first.click()
    expect(page.locator("article", has=page.locator(".chosen")).locator("h4")).to_contain_text("success")
    expect(page.locator(".step.chosen")).to_be_in_viewport()
    expect(page.locator("#explanation")).to_contain_text("before this action, and 1 with it")
    page.get_by_role("button", name="Show in the graph").click()
    expect(page.locator(".state.chosen")).to_be_in_viewport()
    page.locator(".state").nth(2).click()
    expect(page.locator(".step.chosen .observation")).to_have_text("You see red green.")
    page.locator(".edge").first.dispatch_event("click")
    expect(page.locator(".step.chosen")).to_have_attribute("data-step", "0.0")


def test_the_default_algorithm_says_what_it_expected(page, opened, tmp_path):
    _, trained = record(tmp_path, configured("t2spo-gae"), walks(6, groups=3) + walks(1, groups=1, seed=1))[-1]
    opened(tmp_path)
    said = page.locator(".sentence").all_inner_texts()
    assert numbers(said, "The estimator gave a value of") == pytest.approx(trained.state_values, abs=6e-3)
    assert numbers(said, "this step, and of") == pytest.approx(trained.action_values, abs=6e-3)
    assert shown(page, "step") == to_three_digits(trained.credit)
    assert "plus a fading share of the later steps" in why(page, "0.0")
    opened(tmp_path, at="group=1.0")
    expect(page.locator(".reason").first).to_contain_text("the estimator predicts once it has seen 8 states")


def test_a_step_without_graph_credit_gives_the_cause(page, opened, tmp_path):
    played = [[[WON, WON, acting(["on", "back"], "failure", "abd")], [LOST, CUT]], [[WON, LOST]]]
    record(tmp_path, configured("t2spo-graph", "estimator.min_support=3"), played)
    opened(tmp_path, at="group=1.0")
    reasons, young = page.locator(".reason"), "the estimator predicts once it has seen 3 states"
    expect(reasons.first).to_contain_text(f"no credit: all 3 steps from this state took this action; {young}")
    choose(page, group="1.1")
    expect(reasons.first).to_contain_text("no credit: the group earned no reward")


def test_an_untrusted_prior_is_shown_and_is_said_to_be_unused(page, opened, tmp_path):
    record(tmp_path, configured("t2spo-graph"), [*walks(1), [[LOST, CUT]]])
    opened(tmp_path)
    expect(page.locator(".reason").first).to_contain_text(
        "the group earned no reward; the estimator has not yet predicted"
    )
    assert "prior for this state" in why(page, "0.0")


@pytest.mark.parametrize("name", ["ppo", "t2spo-ppo"])
def test_ppo_shows_whole_advantages(page, opened, tmp_path, name):
    _, trained = record(tmp_path, configured(name, "credit.gate_by=constant"), walks(2) + walks(1, groups=1))[-1]
    opened(tmp_path)
    assert shown(page, "advantage") == to_three_digits(trained.per_step)
    expect(page.locator("#key")).to_contain_text("GAE over the critic's values")
    assert "The critic gave a value of 0 before" in why(page, "0.0")
    assert "outcome" not in page.locator("#episodes").inner_text()


def test_webshop(page, opened, tmp_path):
    shop = write(tmp_path / "shop", shop_files([item(options={"color": ["red", "blue"]})]))
    settings = [f"env.data={shop}", "env.max_steps=4", "rollout.max_reply_tokens=99", "rollout.max_prompt_tokens=9999"]
    find, buy = ["search[mug]", "click[b000000001]"], "click[buy now]"
    episodes = [
        play("webshop", [f"<think>so</think><action>{each}</action>" for each in commands], *settings, task="0")
        for commands in ([*find, "click[red]", buy], [*find, "click[blue]", buy], [*find, "click[it]", "dance"])
    ]
    config = configured("graph", "env.name=webshop", "algorithm.feedback=score")
    record(tmp_path / "run", config, [[episodes]])
    opened(tmp_path / "run", at="outcome=mixed")
    (partial,) = [each for each in episodes if each.ending == "failure"]
    expect(page.locator("h4", has_text="failure")).to_contain_text(f"after 4 steps, score {partial.score:.3g}")
    expect(page.locator("mark")).to_have_text(["inadmissible"] * 2)
    expect(page.locator(".observation").nth(2)).to_contain_text("Red Mug")
    # The product's page is a state for each choice of options.
    expect(page.locator("#graph summary")).to_have_text("Graph of 5 states")
    expect(page.locator(".turn")).to_have_count(0)
    assert "the group's mean was" in why(page, "0.2")


@pytest.mark.parametrize(
    ("example", "settings"),
    [
        ("calculator_agent.py", []),
        ("calculator.py", ["env.context=conversation", "env.reply=tools", "env.system=Be brief."]),
    ],
)
def test_an_agents_run_and_a_conversation_are_turns_with_their_tool_calls(page, opened, tmp_path, example, settings):
    name, settings = ROOT / "examples" / example, [*settings, "rollout.max_reply_tokens=200"]
    calls = chats.call("add", '{"a": 1, "b": 2}') + chats.call("add", '{"a": 3, "b": 4}')
    episodes = [play(name, [calls, f"It is {answer}."], *settings, task="1 + 2") for answer in (3, 7)]
    record(tmp_path, configured("t2spo-graph", f"env.name={name}", *settings), [[episodes]])
    opened(tmp_path)
    won = page.locator("article").first
    roles = ["system"] * (example == "calculator.py") + ["user", "assistant", "tool", "assistant"]
    expect(won.locator(".role")).to_have_text(roles)
    expect(won.locator(".call")).to_have_text(["add(a=1, b=2)", "add(a=3, b=4)"])
    expect(won.locator(".tool .observation")).to_have_text("3\n7")
    expect(won.locator(".sentence").last).to_contain_text("Also tried here: “It is 7.” (0)")


def test_a_run_on_s3(page, s3, tmp_path):
    _, trained = record(location := f"{s3}/reported", configured("graph"), walks(2, groups=1))[-1]
    assert report.write_report([location]) == f"{location}/report.html"
    (file := tmp_path / "report.html").write_bytes(RunFolder(location).store.read("report.html"))
    page.goto(file.as_uri())
    assert shown(page, "advantage") == to_three_digits(trained.per_step)
    expect(page.locator("#sampling")).to_have_text("This page has the whole run: 2 training groups.")


def test_a_run_that_fa69023_wrote(page, opened, tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/fa69023/run.tar.xz", tmp_path)
    _, estimates = read_episodes(tmp_path / "run/episodes/train-000002.parquet")
    opened(tmp_path / "run")
    expect(page.locator(".caveat")).to_have_text("This round's file has no advantages, and they cannot be recomputed.")
    credit = estimates.credit[: page.locator(".step").count()]
    texts = page.locator(".numbers", has_text="credit").all_inner_texts()
    assert numbers(texts, "credit") == to_three_digits(credit[credit != 0]) and texts
    expect(page.locator("#graph > p")).to_contain_text("no state identities")
    choose(page, round="1")
    expect(page.locator(".reason").first).to_contain_text("too little history, with 0 of the 8 rows")
    page.get_by_text("More curves").click()
    expect(point_at(page, "Estimator error, in steps", 1)).to_contain_text("1.68; 1.94 from the step index alone")


@pytest.mark.parametrize("name", ["graph", "t2spo-graph"])
def test_each_sentence_agrees_with_the_stored_numbers_and_wandb_gets_the_same(page, opened, tmp_path, name):
    config = configured(name)
    _, trained = record(tmp_path, config, walks(6) + walks(1, groups=1, seed=1))[-1]
    opened(tmp_path)
    said = page.locator(".sentence").all_inner_texts()
    assert numbers(said, "a value of") == to_three_digits(trained.state_values)
    assert numbers(said, "and of") == to_three_digits(trained.action_values)
    credited = [text for text in said if "own credit is" in text]
    assert credited and numbers(credited, "credit is") == to_three_digits(trained.credit[trained.credit != 0])
    rows = sample_rows(StoredRun(RunFolder(tmp_path)).round(7), 4)
    assert sorted(row[COLUMNS.index("why")] for row in rows) == sorted(said)


def test_faults_errors_and_cut_off_replies_are_shown_with_their_text(page, opened, tmp_path):
    crashed = replace(LOST, error=f"Traceback: {HOSTILE}", steps=[replace(LOST.steps[0], reply_cut=True)])
    missing = replace(LOST, steps=[], ending="truncated", fault="the sandbox is down")
    record(tmp_path, configured("grpo"), [[[WON, crashed, missing, replace(CUT, overflowed=True)], [missing]]])
    opened(tmp_path)
    expect(page.locator("h4")).to_have_text(
        [
            "Member 0: success after 2 steps, score 1",
            "Member 1: failure after 1 step, score 0",
            "Member 3: cut off after 2 steps, as its next prompt was too long, score 0",
            "Member 2: could not be played",
        ]
    )
    assert page.locator(".fault").all_text_contents() == [crashed.error, missing.fault]
    expect(page.locator('[data-step="1.0"] .heading')).to_contain_text("step 0, reward 0reply cut off")
    expect(page.locator(".caveat")).to_have_text(
        "Group 1 of this round, task 1-1, could not be played: the sandbox is down"
    )


def test_the_worst_habit_is_the_one_that_loses_and_its_example_opens(page, opened, tmp_path):
    slips = [replace(acting([f"jump {at}"], "failure", "ae"), task_type="heat") for at in (1, 22)]
    heat = [replace(WON, task_type="heat"), *slips]
    record(tmp_path / "a", configured("graph"), [[heat, [WON, acting(["wait"], "failure", "ae")]]] * 3)
    record(tmp_path / "b", configured("grpo"), [[heat]])
    opened(tmp_path / "a", tmp_path / "b")
    page.get_by_text("Worst habits").click()
    expect(page.locator(".habit > .reply")).to_have_text(["jump #", "wait"])
    choose(page, type="heat")
    expect(page.locator(".habit > p")).to_have_text("Lost in 6 of 6 tries, with a mean change of \u22120.333.")
    page.get_by_text("Examples").click()
    page.locator(".habit button").first.click()
    expect(page.locator(".step.chosen .reply")).to_contain_text("jump 1")
    choose(page, run="b")
    expect(page.locator("#habit-list")).to_contain_text("has a predicted value")


def test_each_token_is_shaded_by_its_advantage_and_stays_text(tmp_path, page, opened):
    chat = chats.chat()
    for part in (chat.tokenizer, AutoConfig.for_model("qwen3")):
        part.save_pretrained(tmp_path / "model")
    text = f"é {HOSTILE}"
    ids = np.int32(chat.encode_text(text))
    step = WON.steps[0].changed(text=text, reply=Reply(ids, np.zeros(len(ids), np.float32)))
    gaps = np.float32([-1, -2, 0.5, *[0] * (len(ids) - 3)])  # the first two tokens are one character
    config = configured("distill", "teacher.name=any", f"model.name={tmp_path}/model")
    record(tmp_path / "run", config, [[[replace(WON, steps=[step])]]], teacher=[gaps], policy=[0 * gaps])
    opened(tmp_path / "run")
    assert page.locator(".reply").text_content() == text
    assert page.locator(".reply .loss").all_text_contents() == ["é"]
    assert numbers([page.locator(f".reply .{sign}").get_attribute("title") for sign in ("loss", "gain")], "token") == [
        -3,
        0.5,
    ]
    colours = page.locator(".reply .token").evaluate_all("all => all.map(each => getComputedStyle(each).background)")
    assert len({*colours[:3]}) == 3 and len({*colours[2:]}) == 1
    assert "KL to the teacher" in page.locator("#charts").inner_text()
