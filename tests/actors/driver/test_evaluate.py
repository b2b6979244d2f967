"""`t2spo eval --url` and `t2spo demos`, with a scripted model. tests/test_workflow.py has vLLM's own server."""

import json
import re
import shutil
from collections import defaultdict
from functools import partial
from itertools import count, cycle, pairwise

import pytest

from actors.rollout.demonstrations import read_demonstrations
from actors.rollout.exchanges import Exchange, conversations
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.tool_calls import ParsedReply
from t2spo_ray.pictures import Picture, pictures_in
from t2spo_ray.runs.episode_file import read_episodes, read_steps
from tests.chats import call, play_config
from tests.commands import ROOT, command, metrics, refusal
from tests.helpers import SMALL, episode
from tests.own_code import game, train
from tests.servers import calls, chat_server, free_ports

ENV, AGENT = "examples/sql/env.yaml", "examples/sql/agent.yaml"
KEY = "a-key-of-no-use-12345"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def analyst(request, table=lambda question: 1):
    """Right about cities, and about bosses if `table` gives 1. It refuses results that follow no call."""
    messages = request["messages"]
    for before, message in pairwise(messages):
        if message["role"] == "tool" and message["tool_call_id"] != before["tool_calls"][0]["id"]:
            return 400, "a result of no call"
    question = messages[0]["content"]
    found = [json.loads(each["content"])[0][0] for each in messages if each["role"] == "tool"]
    if not found:
        return calls("sql", query=f"SELECT team FROM staff2 WHERE name='{question.split()[-1][:-1]}'")
    column, number = ("city", 1) if "city" in question else ("boss", table(question))
    query = f"SELECT {column} FROM teams{number} WHERE team='{found[0]}'"
    return calls("sql", query=query) if len(found) == 1 else {"content": found[1]}


def evaluate(answer, *arguments, run=command):
    with chat_server(answer) as (url, requests):
        return run("eval", "strong", *arguments, "--url", url, "rollout.retry_seconds=0"), requests


@pytest.mark.parametrize("recipe", [ENV, pytest.param(AGENT, marks=pytest.mark.slow)])
def test_a_model_at_a_url_is_scored_and_its_best_play_becomes_conversations(recipe, tmp_path):
    settings = [recipe, "eval.split=train", "eval.samples=3", "--tasks=6", "run.dir=strong", "--json"]
    settings.append("rollout.isolate_agents=true")  # for the agent, which is async
    turns = defaultdict(lambda: cycle([1, 2]))
    output, requests = evaluate(partial(analyst, table=lambda question: next(turns[question])), *settings)
    episodes, _ = read_episodes(tmp_path / "strong/episodes/eval-000000.parquet")
    won = {
        task: [each.success for each in episodes if each.assignment.task == task]
        for task in {each.assignment.task for each in episodes}
    }
    scores = json.loads(output)["all"]
    assert (scores["tasks"], len(episodes), len(requests), scores["faults"]) == (6, 18, 54, 0)
    assert scores["success"]["low"] < scores["success"]["value"] == pytest.approx(sum(map(sum, won.values())) / 18)
    assert 0 < scores["tied_groups"] == sum(len({*each}) == 1 for each in won.values()) / 6 < 1
    assert metrics("strong")[0]["eval/tied_groups"] == scores["tied_groups"]
    sent = {(each["model"], each["key"], each["temperature"], each["max_completion_tokens"]) for each in requests}
    assert sent == {("strong", f"Bearer {KEY}", 0.4, 48)}
    assert not [file for file in tmp_path.glob("strong/**/*.*") if KEY.encode() in file.read_bytes()]

    solved = sum(map(any, won.values()))
    assert f"wrote {solved} of 18 episodes" in command("demos", "strong", "demos.jsonl", "--per-task=3")  # no repeats
    lessons = read_demonstrations("demos.jsonl")
    assert len(lessons) == 3 * solved and all(each.tools[0]["function"]["name"] == "sql" for each in lessons)
    queries = [
        each.reply["tool_calls"][0]["function"]["arguments"]["query"] for each in lessons if len(each.messages) == 3
    ]
    assert len(queries) == solved and all("teams1" in query for query in queries)
    assert "None is ever overwritten" in refusal("demos", "strong", "demos.jsonl")
    assert "--min-score" in refusal("demos", "strong", "none.jsonl", "--min-score=2")


def test_a_url_gets_the_messages_and_tools_of_the_local_policy_and_both_store_the_same_conversation(tmp_path):
    _, requests = evaluate(analyst, ENV, "--tasks=1", "run.dir=strong")
    steps = read_steps(tmp_path / "strong/episodes/eval-000000.parquet").to_pylist()
    sent = requests[-1]["messages"]
    replies = [call(**each["tool_calls"][0]["function"]) for each in sent if each["role"] == "assistant"]
    (local,), _ = play_config(load_config(ENV), [*replies, steps[-1]["reply"]], [steps[0]["task"]])
    assert local.conversations == steps[-1]["conversations"]
    stored = json.loads(local.conversations)
    assert [each["content"] for each in stored["messages"][:-1]] == [each["content"] for each in sent]
    assert stored["tools"] == requests[-1]["tools"]


def test_held_out_episodes_never_become_demonstrations(tmp_path):
    output, _ = evaluate(analyst, ENV, "--tasks=2")
    (folder,) = tmp_path.glob("runs/eval-*")
    assert f"t2spo report {folder}" in output and "add eval.samples=8 eval.temperature=1" in output
    assert command("report", folder).strip() == str(folder / "report.html")
    assert "again with eval.split=train" in refusal("demos", folder, "demos.jsonl")
    assert "holds an evaluation" in refusal("train", ENV, f"run.dir={folder}", "run.resume=true")
    assert "already exists" in evaluate(analyst, ENV, f"run.dir={folder}", run=refusal)[0]

    firsts = [
        (tmp_path / f"examples/sql/{split}.csv").read_text().splitlines()[1] for split in ("train", "valid", "test")
    ]
    (tmp_path / "examples/sql/train.csv").write_text("\n".join(["prompt,answer", *firsts]))
    _, requests = evaluate(analyst, ENV, "eval.split=train")
    assert {each["messages"][0]["content"] for each in requests} == {firsts[0].split(",")[0]}


@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "Set OPENAI_API_KEY"), (404, "as the server lists it"), (400, "--tool-call-parser")]
)
def test_a_refusal_says_what_to_do_and_hides_the_key(status, remedy, tmp_path):
    said, _ = evaluate(lambda _: (status, f"no, {KEY}"), ENV, "--tasks=2", run=refusal)
    assert remedy in said and KEY not in said and not (tmp_path / "runs").exists()


def test_a_wrong_url_says_what_to_do():
    closed = f"http://127.0.0.1:{free_ports(1)[0]}/v1"
    assert "server has started" in refusal("eval", "m", ENV, "--url", closed, "--tasks=1", "rollout.retries=0")
    for url in (closed.removeprefix("http://"), closed.replace("//", "//me:hunter22@")):
        assert (said := refusal("eval", "m", ENV, "--url", url)).startswith(
            "error: give --url as"
        ) and "hunter" not in said


def test_an_outage_is_retried_and_one_that_lasts_loses_no_episode(tmp_path):
    tries = count()
    output, requests = evaluate(
        lambda asked: (503, "busy") if next(tries) < 2 else analyst(asked), ENV, "--tasks=1", "--json"
    )
    assert (json.loads(output)["all"]["faults"], len(requests)) == (0, 5)

    def on_cities(request):
        return analyst(request) if "city" in request["messages"][0]["content"] else (500, "broken")

    said, _ = evaluate(on_cities, ENV, "rollout.retries=0", "run.dir=half", run=refusal)
    assert "16 of 32 episodes could not be played" in said and "broken" in said
    assert len(read_episodes(tmp_path / "half/episodes/eval-000000.parquet")[0]) == 16


@pytest.mark.parametrize("recipe", [ENV, pytest.param(AGENT, marks=pytest.mark.slow)])
def test_a_prompt_over_the_servers_context_cuts_the_episode_off(recipe):
    def short(request):
        return analyst(request) if len(request["messages"]) < 3 else (400, "This model's maximum context length is 9")

    evaluate(short, recipe, "--tasks=2", "run.dir=cut")
    assert [metrics("cut")[0][f"eval/{key}"] for key in ("overflowed", "episode_steps", "errors")] == [1, 1, 0]


def test_a_call_that_cannot_be_read_is_malformed_and_is_not_taught():
    def stumbling(request):
        messages = request["messages"]
        if len(messages) == 1:
            return {"tool_calls": [{"id": "a", "type": "function", "function": {"name": "sql", "arguments": "{"}}]}
        assert messages[2]["role"] == "user" and "JSON object" in messages[2]["content"]
        return analyst(request | {"messages": [messages[0], *messages[3:]]})

    evaluate(stumbling, ENV, "eval.split=train", "--tasks=1", "run.dir=strong")
    assert [metrics("strong")[0][key] for key in ("eval/success", "eval/malformed")] == [1, 0.25]
    command("demos", "strong", "demos.jsonl")
    assert [len(each.messages) for each in read_demonstrations("demos.jsonl")] == [3, 5, 7]


def test_reasoning_that_a_server_took_out_counts_for_a_reply_in_tags():
    def looking(_):
        return {"content": "<action>look</action>", "reasoning": "Hm."}

    output, requests = evaluate(looking, "quickstart", *SMALL, "--tasks=1", "run.dir=free", "rollout.constrained=false")
    assert metrics("free")[0]["eval/malformed"] == 0 and [len(each["messages"]) for each in requests] == [1] * 6
    assert "free text" not in output and "free text" in evaluate(looking, "quickstart", *SMALL, "--tasks=1")[0]


def test_a_rewritten_history_begins_a_new_conversation_and_is_only_context():
    asked, said = ({"role": role, "content": role} for role in ("user", "assistant"))
    chats = [[asked], [asked, said, asked], [asked, said, asked, said | {"content": "edited"}, asked]]
    exchanges = [
        Exchange(each, (), ParsedReply(text))
        for each, text in zip(chats, ["assistant", "b", "c</think>d"], strict=True)
    ]
    rows = [json.loads(line)["messages"] for line in conversations(exchanges, episode(3).steps).splitlines()]
    found = [[(each["content"], each["weight"]) for each in row if "weight" in each] for row in rows]
    assert found == [[("assistant", 1), ("b", 1)], [("assistant", 0), ("edited", 0), ("<think>c</think>d", 1)]]


def test_a_runs_demonstrations_are_its_best_training_episodes(policy, tmp_path):
    scored = "return Observation('', reward=sum(map(ord, action)), done=True)"
    settings = [
        *game(tmp_path, scored, first="self.task"),
        "rollout={max_reply_tokens: 40, temperature: 2}",
        "eval.every=1",
    ]
    train(policy, tmp_path, *settings, "rollout.group_size=6")
    episodes, _ = read_episodes(tmp_path / "run/episodes/train-000001.parquet")
    whole = sorted((each for each in episodes if not each.steps[0].reply_cut), key=lambda each: each.score)
    assert re.match(r"wrote [1-4] of 24", command("demos", tmp_path / "run", "demos.jsonl"))
    found = {each.messages[0]["content"]: each.reply["content"] for each in read_demonstrations("demos.jsonl")}
    assert found == {each.assignment.task: each.steps[0].text for each in whole if each.score}


def test_pictures_reach_the_server_and_the_demonstrations_and_are_stored_once(tmp_path):
    lake = [
        "env.name=gym:FrozenLake-v1",
        "env.options.render_mode=rgb_array",
        "env.context=conversation",
        "env.reply=text",
    ]
    settings = ["agent", *lake, "env.max_steps=2", "eval.split=train", "--tasks=2", "run.dir=seen"]
    _, requests = evaluate(lambda _: {"content": "east"}, *settings)
    sent = {Picture.of(each["messages"][-1]["content"][0]["image_url"]["url"]) for each in requests}
    episodes, _ = read_episodes(file := tmp_path / "seen/episodes/eval-000000.parquet")
    assert len(sent) > 1 and sent == {picture for each in episodes for step in each.steps for picture in step.images}
    assert "base64" not in str(read_steps(file)["conversations"].to_pylist())
    command("demos", "seen", "demos.jsonl", "--min-score=0")
    assert {picture for each in read_demonstrations("demos.jsonl") for picture in pictures_in(each.messages)} == sent
