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
from t2spo_ray.config.loading import dump_config
from t2spo_ray.monitoring import report
from t2spo_ray.monitoring.episode_table import sample_episodes, table_rows
from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import NO_PROMPT
from t2spo_ray.runs.episode_file import read_steps
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import NO_REPLY, Reply
from tests import chats
from tests.commands import ROOT
from tests.reports import acting, configured, evaluate, page_data, record, walks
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
        page.goto("about:blank")
        page.goto(f"{Path(report.write_report([str(run) for run in runs])).as_uri()}#{at}")
        loaded(page)

    return open


def loaded(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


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
    """Open the explanation of a step, given as ROUND.MEMBER.STEP, and return all that the step then says."""
    (found := page.locator(f'[data-step="{step}"]')).locator(".heading button").click()
    return found.inner_text()


def numbers(texts, name):
    """The number after `name` in each text."""
    return [float(re.search(rf"{name} ([-+.\de]*\d)", text.replace("\u2212", "-"))[1]) for text in texts]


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
    page.locator("#graph summary").click()
    page.locator(".state").first.hover()
    expect(page.locator("#tip .text")).to_have_text(HOSTILE)
    assert "All steps from this state" not in why(page, "1.0.0")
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
    why(page, "2.0.1")
    page.get_by_label("a", exact=True).uncheck()
    view, address = chosen(page), page.url
    assert view[0] == ["b", "train", "2", "heat", "failure", "2.2"]
    assert "Round 2, group 2" in view[1] and "member 1:" not in view[1] and "This episode scored" in view[1]

    page.reload()
    loaded(page)
    assert chosen(page) == view
    expect(page.get_by_label("a", exact=True)).not_to_be_checked()
    (other := tmp_path / "other.html").write_text("Another page.")
    page.goto(other.as_uri())
    page.go_back()
    loaded(page)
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
    expect(page.locator("[name=group] option")).to_have_text(
        ["round 1, group 1, won 1 of 4, mean score 0.25: task 1-1"]
    )
    won, cut, *_ = titles = page.locator("h4").all()
    assert (won.inner_text(), cut.inner_text()) == (
        "Round 1, member 3: success after 2 steps, score 1",
        "Round 1, member 0: cut off after 2 steps, score 0",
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
    expect(note).to_contain_text(re.compile("of the run's 450 training groups. Of round 150 it has 1 of 3."))
    choose(page, round="2")
    expect(note).to_contain_text("Of round 2 it has 0 of 3.")

    _, *command = shlex.split(note.locator("code").inner_text())
    page.goto((tmp_path / CliRunner().invoke(app, command, catch_exceptions=False).stdout.strip()).as_uri())
    expect(page.locator("[name=group] option")).to_have_count(3)
    expect(note.locator("code")).to_have_count(0)
    assert page.locator("article").count() * 3 == len(batch.episodes)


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
    assert "All steps from this state" in why(page, "1.0.2")


def test_faults_errors_and_cut_off_replies_are_shown_with_their_text(page, opened, tmp_path):
    crashed = replace(LOST, error=f"Traceback: {HOSTILE}", steps=[replace(LOST.steps[0], reply_cut=True)])
    missing = replace(LOST, steps=[], ending="truncated", fault="the sandbox is down")
    record(tmp_path, configured("grpo"), [[[WON, crashed, missing, replace(CUT, overflowed=True)], [missing]]])
    opened(tmp_path)
    expect(page.locator("h4")).to_have_text(
        [
            "Round 1, member 0: success after 2 steps, score 1",
            "Round 1, member 1: failure after 1 step, score 0",
            "Round 1, member 3: cut off after 2 steps, as its next prompt was too long, score 0",
            "Round 1, member 2: could not be played",
        ]
    )
    assert page.locator(".fault").all_text_contents() == [crashed.error, missing.fault]
    expect(page.locator('[data-step="1.1.0"] .heading')).to_contain_text("step 0, reward 0reply cut off")
    choose(page, group="1.1")
    expect(page.locator(".fault")).to_have_text(missing.fault)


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


def test_a_step_without_credit_gives_the_cause(page, opened, tmp_path):
    record(tmp_path / "a", configured("t2spo", "credit.gate_by=constant"), [*walks(2), [[WON, CUT, LOST]]])
    record(tmp_path / "b", configured("grpo"), [[[WON, CUT]]])
    opened(tmp_path / "a", tmp_path / "b")
    assert "No credit: the observation did not change." in why(page, "3.1.0")
    assert "No credit: the episode failed here." in why(page, "3.2.0")
    choose(page, run="b")
    assert "credit" not in why(page, "1.0.0")


def test_a_tool_call_is_shown_and_so_is_the_conversation_that_the_model_saw(page, opened, tmp_path):
    name, settings = ROOT / "examples/calculator_agent.py", ["rollout.max_reply_tokens=200"]
    episode = play(name, [chats.call("add", '{"a": 1, "b": 2}'), "It is 3."], *settings, task="1 + 2")
    record(tmp_path, configured("grpo", f"env.name={name}", f"model.name={tmp_path}/model", *settings), [[[episode]]])
    opened(tmp_path)
    expect(page.locator(".action")).to_have_text("add(a=1, b=2)")
    assert f"where the tokenizer of {tmp_path}/model is" in why(page, "1.0.1")
    (tokenizer := chats.chat().tokenizer).save_pretrained(tmp_path / "model")
    opened(tmp_path, at="group=1.0&step=1.0.1")
    prompt = tokenizer.decode(episode.steps[1].prompt)
    assert "<|im_start|>" in prompt and page.locator("#prompt").text_content() == f"{prompt}It is 3.<|end|>"
    assert page.locator("#prompt .sampled").all_text_contents() == [*"It is 3.", "<|end|>"]


def test_a_held_out_task_stands_beside_itself_at_the_start(page, opened, tmp_path):
    missing = replace(LOST, steps=[], ending="truncated", fault="the sandbox is down")
    record(tmp_path, configured("grpo"), [[[WON]]])
    evaluate(tmp_path, 0, [[WON, WON], [LOST, CUT], [WON, LOST]])
    evaluate(tmp_path, 5, [[WON, WON], [WON, LOST], [missing, missing]])
    opened(tmp_path)
    page.locator("figure", has_text="Held-out success").get_by_role("link", name="episodes").click()
    expect(page.locator("#sampling")).to_contain_text("Round 5 had 50% success and a mean score of 0.5, over 6 held")
    choose(page, outcome="better")
    expect(page.locator("[name=group] option")).to_have_text(
        "won 0 of 2, mean score 0 → won 1 of 2, mean score 0.5: test 1"
    )
    titles = ["0, member 0: failure", "5, member 0: success", "0, member 1: cut off", "5, member 1: failure"]
    expect(page.locator("h4")).to_contain_text(titles)
    choose(page, outcome="", group="5.2")
    expect(page.locator("#key")).to_have_text("Round 0: won 1 of 2, mean score 0.5. Round 5: not played.")
    choose(page, outcome="worse")
    expect(page.locator("[name=group] option")).to_contain_text(["test 2"])


def test_the_folder_of_an_evaluation_behind_an_api(page, opened, tmp_path):
    (folder := tmp_path / "gpt").mkdir()
    (folder / "config.yaml").write_bytes(dump_config(configured("grpo", "model.name=a/model:behind an API")))
    steps = [step.changed(prompt=NO_PROMPT, reply=NO_REPLY) for step in WON.steps]
    evaluate(folder, 0, [[replace(WON, steps=steps)]])
    opened(folder)
    expect(page.locator("#arms")).not_to_contain_text(re.compile("grpo|at round"))
    expect(page.locator("#habits")).to_be_hidden()
    assert "no token ids" in why(page, "0.0.1")


@pytest.mark.parametrize(
    ("release", "lack"),
    [("fa69023", "has no advantages"), ("16cc6ea", "the advantages' terms"), ("ea8e45b", "the advantages' terms")],
)
def test_an_earlier_releases_run_shows_what_it_stored_and_says_what_it_lacks(page, opened, tmp_path, release, lack):
    shutil.unpack_archive(ROOT / f"tests/stored/{release}/run.tar.xz", tmp_path)
    run = RunFolder(tmp_path / "run")
    rows = read_steps(*run.episode_file("train", last := run.played("train")[-1])).to_pylist()
    first = next(row for row in rows if row["credit"])
    rows = [row for row in rows if row["group"] == first["group"]]
    opened(run, at=f"group={last}.{first['group']}&step={last}.{first['member']}.{first['step']}")
    expect(page.locator("#key")).to_contain_text(lack)
    credit = numbers(page.locator(".heading", has_text="credit").all_inner_texts(), "credit")
    assert credit == to_three_digits(row["credit"] for row in rows if row["credit"])
    assert page.locator(".step.gain").count() == sum((row["advantage"] or 0) > 0 for row in rows)
    expect(page.locator("#prompt .sampled").first).to_be_visible()


def test_images_stand_beside_their_steps_in_every_group_and_a_sample_scales_large_ones_down(page, opened, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (300, 900, 3), np.uint8)
    large, small = Picture.of(noise), Picture.of(noise[:8, :8])
    first, second = WON.steps
    steps = [first.changed(images=(small, large)), second]
    record(tmp_path, configured("grpo"), [[[replace(WON, steps=steps, final_images=(small,))]] * 2])
    opened(tmp_path, at="group=1.1")
    widths = "all => Promise.all(all.map(image => image.decode().then(() => image.naturalWidth)))"
    parts = ['[data-step="1.0.0"]', '[data-step="1.0.1"]', ".end"]
    assert [page.locator(f"{part} img").evaluate_all(widths) for part in parts] == [[8, 489], [], [8]]
    expect(page.locator("#sampling")).to_contain_text("large images scaled down")
    assert page_data(tmp_path, rounds=[1])[0]["rounds"][0]["groups"][1]["images"] == [small.url(), large.url()]
    assert len(table_rows(sample_episodes(read_steps(tmp_path / "episodes/train-000001.parquet"), 2))) == 4
