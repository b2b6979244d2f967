"""The adapters, against the real packages, and the bundled conversation."""

import re
import socket
import sys
from importlib.util import find_spec

import pytest

import envs
from t2spo_ray.errors import ConfigError
from tests.chats import call, play
from tests.commands import ROOT, environment, started
from tests.servers import free_ports, until

TEXT, TOOLS = ["env.context=conversation", "env.reply=text"], ["env.context=conversation", "env.reply=tools"]
THRESHOLD = "env.success_threshold=1"
GAME = "gem:game:GuessTheNumber-v0-easy"
needs_gem = pytest.mark.skipif(not find_spec("gem"), reason="gem-llm is not installed")


@needs_gem
def test_a_gem_game_states_no_success_since_it_pays_for_a_loss_too():
    env, endings = envs.make(GAME), set()
    for task in env.tasks("test"):
        seen, guess = env.reset(task), 0
        assert seen.text.endswith("Enter your next guess.") and seen == env.reset(task)
        while not seen.done:
            seen = env.step(f"\\boxed{{{(guess := guess + 1)}}}")
        endings.add(("Congratulations" in seen.text, seen.success, seen.reward > 0))
    assert endings == {(True, None, True), (False, None, True)}


@needs_gem
def test_naming_a_gem_game_is_all_the_glue():
    def halve(prompt):
        low = max([0, *map(int, re.findall(r"higher than (\d+)", prompt))])
        return f"\\boxed{{{(low + min([11, *map(int, re.findall(r'lower than ([0-9]+)', prompt))])) // 2}}}"

    assert all(play(GAME, halve, *TEXT, THRESHOLD, task=str(seed))[0][0].success for seed in range(4))


@needs_gem
def test_a_gem_environment_that_can_be_closed_is():
    import gem
    from gem.envs.game_env.guess_the_number import GuessTheNumberEnv

    class Holding(GuessTheNumberEnv):
        def close(self):
            closed.append(self)

    closed = []
    gem.register("test:Holding-v0", Holding)
    for name in ("gem:test:Holding-v0", GAME):
        envs.make(name).close()
    assert len(closed) == 1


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

    episodes, _ = play(f"{openenv}/parrot", reply, *TEXT, THRESHOLD, "env.options.stem=x", count=3, task="7")
    assert [([s.observation for s in e.steps], e.ending, e.info) for e in episodes] == [
        (["Say x7.", "No."], "success", {"length": 2})
    ] * 3
    cut, _ = play(f"{openenv}/parrot", ["wrong"], *TEXT, "env.max_steps=1", count=3, task="7")
    assert [episode.ending for episode in cut] == ["truncated"] * 3


@pytest.mark.slow
def test_an_openenv_session_outlives_a_reply_that_takes_longer_than_the_server_waits_for_a_pong(openenv):
    (episode,), _ = play(f"{openenv}/parrot", ["word7"], *TEXT, task="7", seconds=3)
    assert episode.score == 1


def test_an_openenv_win_counts_though_its_observation_lacks_the_field_to_show(openenv):
    (episode,), _ = play(f"{openenv}/parrot", ["word7!"], *TEXT, "env.options.text=text", task="7")
    assert (episode.score, episode.ending, episode.final_observation) == (
        1,
        "success",
        '{"winner": "you", "success": true}',
    )
    with pytest.raises(ConfigError, match="no 'board', only: text"):
        play(f"{openenv}/parrot", ["word7"], *TEXT, "env.options.text=board", task="7")


def test_an_openenv_action_is_a_tool(openenv):
    (episode,), engine = play(
        f"{openenv}/parrot", [call("act", "{}"), call("act", '{"word": "word7"}')], *TOOLS, task="7"
    )
    assert '"description": "Say a word."' in engine.chat.tokenizer.decode(episode.steps[0].prompt)
    assert (episode.steps[1].observation, episode.steps[0].malformed) == ("Error: word: Field required", True)
    assert (episode.score, episode.states_success) == (1, False)


def test_an_openenv_servers_mcp_tools_are_the_policys(openenv):
    replies = [call("add", '{"a": 1, "b": 2}'), call("add", '{"a": "x"}'), "It is 3."]
    (episode,), _ = play(f"{openenv}/adder", replies, *TOOLS, "env.max_steps=3")
    assert [step.observation for step in episode.steps[:2]] == ["What is 1 + 2?", "3"]
    assert [step.malformed for step in episode.steps] == [False, True, True]  # the server takes no text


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
