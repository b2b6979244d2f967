"""No stored file holds a secret. All those here are made up."""

import json
import os
from unittest.mock import patch
from urllib.parse import quote

import openai
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.rollout.env_calls import TRACEBACK_CHARS, EnvCrash
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import ALGORITHMS
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.text import without_secrets
from tests.chats import chat, play_function
from tests.commands import command
from tests.own_code import game, train
from tests.reports import data_in

SECRET = "madeup7Qp2Lr9Zt4x"
STEP = """
import os
secret = os.environ["OPENAI_API_KEY"]
if len(self.past) == 2 and self.task == "train0":
    raise ValueError(secret)
won = len(self.past) == 2 and self.task == "train1"
return Observation(f"quahog {secret}", [f"use {secret}"], won, won, won, info={secret: 1})
"""


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_key_that_an_environment_prints_is_in_no_file_and_no_token(policy, tmp_path, monkeypatch, algorithm):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    first = "'Go.', goal=__import__('os').environ['OPENAI_API_KEY']"
    settings = [*game(tmp_path, STEP, first=first), f"algorithm.name={algorithm}"]
    settings += ["estimator.features=words"] * algorithm.startswith("t2spo-") + ["wandb.mode=offline"] * (
        algorithm == "t2spo"
    )
    output = train(policy, tmp_path, *settings, *[f"teacher.name={policy}"] * (algorithm == "distill"))
    command("report", tmp_path / "run")
    texts = {"output": output, "report": data_in(tmp_path / "run/report.html")}
    for file in filter(os.path.isfile, (tmp_path / "run").rglob("*")):
        texts[file] = str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_text("latin-1")
    episodes, _ = read_episodes(tmp_path / "run/episodes/train-000001.parquet")
    texts["tokens"] = "".join(Chat.load(policy).tokenizer.decode([each.steps[-1].prompt for each in episodes]))
    assert "quahog [secret]" in texts["tokens"]
    assert not [name for name, text in texts.items() if SECRET in text]


def test_a_key_that_an_agent_sends_is_replaced_before_the_policy_reads_it(tmp_path, monkeypatch):
    def agent(endpoint):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        tools = [{"type": "function", "name": "add", "description": SECRET}]
        client.responses.create(model="m", instructions=SECRET, input=f"env: {SECRET}", tools=tools)
        return True

    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    (step,) = play_function(tmp_path, agent)[0].steps
    assert chat().tokenizer.decode(step.prompt).count("[secret]") == 3 and step.observation == "env: [secret]"


@given(
    st.sampled_from(["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OPENAI_KEY", "DB_PASS", "DATABASE_URL"]),
    st.text('aZ9/+"\\é', max_size=6),
    st.sampled_from([str, json.dumps, lambda text: quote(text, safe="")]),
    st.text(max_size=5),
)
def test_a_secret_variable_is_replaced_however_it_is_named_and_spelled(name, ending, spell, around):
    secret = SECRET + ending
    value = f"postgres://me:{quote(secret, safe='')}@db/shop" if name == "DATABASE_URL" else f"{secret}\n"
    with patch.dict(os.environ, {name: value}):
        assert SECRET not in without_secrets(around + spell(secret) + around)
        assert without_secrets(around) == around


def test_ordinary_variables_stay(monkeypatch):
    plain = {"PWD": "/home/me/project1234567890", "MAX_TOKENS": "100000000", "SORT_KEY": "created_at", "A_TOKEN": "no"}
    for name, value in plain.items():
        monkeypatch.setenv(name, value)
    assert without_secrets(plain) == plain


def test_a_long_traceback_is_not_cut_inside_a_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert SECRET[3:] not in EnvCrash("", SECRET + "." * (TRACEBACK_CHARS - len(SECRET) + 3)).traceback


@pytest.mark.parametrize(
    "option",
    [
        "dsn=host=db user=me password={}",
        "odbc=Server=db;Uid=me;Pwd={};",
        "headers=['Authorization: Basic {}']",
        "headers=['X-Api-Key: {}']",
        "headers=[[Authorization, {}]]",
        "openai_key={}",
        "passphrase={}",
        "db.pwd={}",
        "auth=[me, {}]",
        "arguments=[--password, {}]",
        "command=psql --password={}",
        "hook=https://hooks.slack.com/services/T0/B0/{}",
        "value=xoxb-1234-{}",
        "note=from-the-environment-1234",
    ],
)
def test_a_secret_in_an_option_is_refused(monkeypatch, option):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment-1234")
    with pytest.raises(ConfigError, match="looks like a secret") as refusal:
        load_config(None, ["env.name=a.py", f"env.options.{option.format(SECRET)}"])
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    "option",
    [
        "answer_key=final_answer_number_2",
        "keys=[red, blue]",
        "commit=1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        "items=[token, coin]",
        "pass=true",
        "goal=Say the password to pass.",
    ],
)
def test_an_ordinary_option_is_taken(option):
    assert load_config(None, ["env.name=a.py", f"env.options.{option}"]).env.options
