import re

import pytest

from tests.chats import play
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]


def test_the_manuals_example_for_other_trainers_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/method.md").read_text(), re.S)
    exec(shown, names := {})
    assert names["advantages"][0] > 0 > names["advantages"][1]


def test_the_worked_algorithm_is_the_example_that_the_tests_train():
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    assert shown in (ROOT / "examples/step_cost.py").read_text()


def test_the_manuals_agent_is_ten_lines_and_plays(tmp_path):
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-agent.md").read_text(), re.S)
    (tmp_path / "agent.py").write_text(shown)
    episodes, _ = play(tmp_path / "agent.py", ["11", "12"], "rollout.concurrency=1", count=2)
    assert [episode.success for episode in episodes] == [True, False]
    assert len([line for line in shown.splitlines() if line]) <= 10
