"""The report, in headless Chromium."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from t2spo_ray.config import CreditConfig
from t2spo_ray.method.credit import score_episodes
from t2spo_ray.monitoring import report
from t2spo_ray.runs.episode_file import encode_episodes
from t2spo_ray.runs.folder import RunFolder
from tests.helpers import episode, small

HOSTILE = "</script><script>document.title='run'</script><!--<script><img src=x onerror=alert(1)> {{ 1 }} &amp; \u2028"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def written(folder, rounds):
    (run := RunFolder(folder)).describe(small("rollout.tasks=2", "run.rounds=99"), {})
    won = episode(2, seen=[HOSTILE, "b", "c"])
    won = replace(won, task_type="heat", steps=[replace(step, text=HOSTILE, action="") for step in won.steps])
    batch = [won, replace(episode(2, "truncated", member=1, seen=[*"aab"]), task_type="heat")]
    batch += [replace(episode(1, "failure", group=1), task_type=HOSTILE)]
    for round in range(1, rounds + 1):
        scores = score_episodes(batch, np.array([2.0, 3, 5, 5, 1]), CreditConfig())
        run.store.write(run.episodes("train", round), encode_episodes(batch, scores))
        run.append_metrics({"round": round, "train/success": round / 99})
    run.store.append("metrics.jsonl", b'{"round": ')  # the run is in progress
    return str(run)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser):
    page, troubles = browser.new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or troubles.append(request.url))

    def open(*runs):
        page.goto(f"file://{report.write_report(runs)}")
        return page

    yield open
    assert not troubles


def test_text_stays_text_and_every_step_shows_its_credit_or_why_not(opened, tmp_path):
    page = opened(written(tmp_path / "<i>&amp;", 3))
    assert page.title() == "<i>&amp; · t2spo"
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    won, cut = page.locator("article").all()
    assert won.locator(".observation").first.text_content() == won.locator(".reply").first.text_content() == HOSTILE
    assert [item.get_attribute("class") for item in won.locator("li").all()] == ["loss", "gain"]
    assert cut.locator("i").all_inner_texts() == [
        "no credit: the observation did not change",
        "no credit: the step limit ended the episode here",
    ]
    assert won.bounding_box()["y"] == cut.bounding_box()["y"]
    assert won.locator("circle").count() == 3


def test_filters_and_several_runs(opened, tmp_path):
    page = opened(written(tmp_path / "a", 3), written(tmp_path / "b", 5), written(tmp_path / "new", 0))
    expect(page.locator("figure", has_text="Training success").locator("circle")).to_have_count(8)
    for name, value, groups in [("run", "1", 10), ("round", "4", 2), ("type", "heat", 1), ("ending", "success", 1)]:
        page.select_option(f"[name={name}]", value)
        expect(page.locator("[name=group] option")).to_have_count(groups)
    expect(page.locator("article h3")).to_have_text("success after 2 steps")
    page.select_option("[name=ending]", "failure")
    expect(page.locator("#episodes")).to_have_text("No episode fits these filters.")
    page.select_option("[name=run]", "2")
    expect(page.locator("#episodes")).to_have_text("No episodes yet.")


def test_a_long_run_is_sampled_and_the_page_says_how(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TEXT_BUDGET", 1000)
    page = opened(written(tmp_path / "long", 21))
    expect(page.locator("#sampling")).to_contain_text(
        "first 1 of 2 training groups, from 3 evenly spaced rounds out of 21"
    )
    assert page.locator("[name=round] option").all_inner_texts() == ["any", "1", "11", "21"]
