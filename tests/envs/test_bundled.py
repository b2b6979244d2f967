"""The adapters, against the real packages, and the bundled conversation."""

import re
import socket
import sys
from importlib.util import find_spec

import pytest

import envs
from tests.chats import call, play
from tests.commands import ROOT, environment, started
from tests.servers import free_ports, until

TEXT, TOOLS = ["env.context=conversation", "env.reply=text"], ["env.context=conversation", "env.reply=tools"]
GAME = "gem:game:GuessTheNumber-v0-easy"
needs_gem = pytest.mark.skipif(not find_spec("gem"), reason="gem-llm is not installed")


@needs_gem
def test_a_gem_game_is_a_success_only_when_it_is_won():
    env, endings = envs.make(GAME), set()
    for task in env.tasks("test"):
        seen, guess = env.reset(task), 0
        assert seen.text.endswith("Enter your next guess.") and seen == env.reset(task)
        while not seen.done:
            seen = env.step(f"\\boxed{{{(guess := guess + 1)}}}")
        assert seen.success == ("Congratulations" in seen.text)
        endings.add((seen.ending, seen.reward > 0))
    assert endings == {("success", True), ("failure", True)}


@needs_gem
def test_naming_a_gem_game_is_all_the_glue():
    def halve(prompt):
        low = max([0, *map(int, re.findall(r"higher than (\d+)", prompt))])
        return f"\\boxed{{{(low + min([11, *map(int, re.findall(r'lower than ([0-9]+)', prompt))])) // 2}}}"

    assert all(play(GAME, halve, *TEXT, task=str(seed))[0][0].success for seed in range(4))


@pytest.fixture(scope="module")
def openenv(tmp_path_factory):
    if not find_spec("openenv"):
        pytest.skip("openenv is not installed")

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port)) or server.poll() is not None

    (port,), log = free_ports(1), tmp_path_factory.mktemp("openenv") / "log"
    env = environment(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")
    with started([sys.executable, "-m", "tests.envs.openenv_server", port], log, env=env, cwd=ROOT) as server:
        until(listens)
        yield f"openenv:http://127.0.0.1:{port}"


@pytest.mark.slow
def test_episodes_take_turns_on_an_openenv_server_with_one_session(openenv):
    def reply(prompt):
        return "x7" if "No." in prompt else "wrong"

    episodes, _ = play(f"{openenv}/parrot", reply, *TEXT, "env.options.stem=x", count=3, task="7")
    assert [([s.observation for s in e.steps], e.ending, e.info) for e in episodes] == [
        (["Say x7.", "No."], "success", {"length": 2})
    ] * 3
    cut, _ = play(f"{openenv}/parrot", ["wrong"], *TEXT, "env.max_steps=1", count=3, task="7")
    assert [episode.ending for episode in cut] == ["truncated"] * 3


@pytest.mark.slow
def test_an_openenv_session_outlives_a_reply_that_takes_longer_than_the_server_waits_for_a_pong(openenv):
    (episode,), _ = play(f"{openenv}/parrot", ["word7"], *TEXT, task="7", seconds=3)
    assert episode.success


def test_an_openenv_action_is_a_tool(openenv):
    (episode,), engine = play(
        f"{openenv}/parrot", [call("act", "{}"), call("act", '{"word": "word7"}')], *TOOLS, task="7"
    )
    assert '"description": "Say a word."' in engine.chat.tokenizer.decode(episode.steps[0].prompt)
    assert (episode.steps[1].observation, episode.steps[0].malformed) == ("Error: word: Field required", True)
    assert episode.success


def test_an_openenv_servers_mcp_tools_are_the_policys(openenv):
    replies = [call("add", '{"a": 1, "b": 2}'), call("add", '{"a": "x"}'), "It is 3."]
    (episode,), _ = play(f"{openenv}/adder", replies, *TOOLS, "env.max_steps=3")
    assert [step.observation for step in episode.steps[:2]] == ["What is 1 + 2?", "3"]
    assert [step.malformed for step in episode.steps] == [False, True, False]


def test_recall_holds_out_its_names_and_answers_and_its_expert_wins():
    env, words = envs.make("recall"), {}
    for split in ("train", "valid", "test"):
        for task in env.tasks(split)[:96]:
            seen = env.reset(task)
            words.setdefault(split, set()).add(seen.text.split()[0])
            assert env.step("no").ending == "failure"
            while not (seen := env.step(answer := env.inner.expert())).done:
                words[split].add(answer)
            assert seen.success
    assert sum(map(len, words.values())) == len(set.union(*words.values()))
