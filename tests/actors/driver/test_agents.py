"""The examples with tools, trained from the command line on both engines."""

from importlib.util import find_spec

import pytest

from t2spo_ray.runs.episode_file import read_episodes, read_steps
from tests.commands import EAGER, ONE_THREAD, ROOT, command, metrics, refusal, t2spo

TOOLS = [f"env.name={ROOT}/examples/calculator.py", "env.context=conversation", "env.reply=tools"]
SMALL = ["env.options.largest=9", "rollout.max_prompt_tokens=1000", "env.max_steps=3", "wandb.mode=disabled"]
RUN = [
    *SMALL,
    *ONE_THREAD,
    "rollout.tasks=4",
    "rollout.temperature=1",
    "run.rounds=2",
    "eval.every=0",
    "rollout.group_size=4",
    "estimator.min_support=4",
    "warmstart.steps=0",
]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A tiny policy that calls `add`, and often errs. The agent's SDK words that tool more fully than we do."""
    folder = tmp_path_factory.mktemp("caller")
    (folder / "both.py").write_text("""
import dataclasses
from envs import Tool
from examples import calculator, calculator_agent

class Both(calculator.Calculator):
    def tools(self):
        ours = Tool.of(self.add)
        return [ours if self.a % 2 else dataclasses.replace(ours, parameters=calculator_agent.add.params_json_schema)]
""")
    tiny = ["model.name=tiny", "warmstart={steps: 120, episodes: 76, batch: 16, noise: 0, mistakes: 0, lr: 3e-3}"]
    command("warmstart", "agent", *TOOLS, f"env.name={folder}/both.py", *SMALL, *tiny, f"run.dir={folder}/run")
    return folder / "run/warmstart"


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize("example", ["environment", "agent"])
def test_the_example_trains_on_what_was_sampled(caller, tmp_path, example, engine):
    if not find_spec(engine):
        pytest.skip(f"{engine} is not installed")
    named = TOOLS if example == "environment" else [f"env.name={ROOT}/examples/calculator_agent.py"]
    hardware = [f"rollout.engine={engine}", f"run.ray={(example == 'agent') == (engine == 'vllm')}"]
    result = t2spo(
        "train", "agent", *named, *RUN, *hardware, f"model.name={caller}", f"run.dir={tmp_path}/run", **EAGER
    )
    assert result.returncode == 0, result.stderr
    for line in metrics(tmp_path / "run")[-2:]:
        assert line["policy/sampler_gap_max"] < 1e-3 < line["policy/grad_norm"]
        assert (line["train/episodes"], line["train/set_aside"]) == (16, 0)
    episodes, _ = read_episodes(file := tmp_path / "run/episodes/train-000001.parquet")
    calling = [each for each in episodes if each.steps[0].action.startswith("add(a=")]
    assert len(calling) > 8
    for first, second, *_ in (episode.steps for episode in calling):
        assert second.prompt.tolist()[: len(first.prompt) + len(first.reply.ids)] == [*first.prompt, *first.reply.ids]
    assert any(read_steps(file)["advantage"].to_pylist())


def test_a_prompt_file_is_kept_with_the_run_and_an_edit_to_it_is_noticed(policy, tmp_path):
    (file := tmp_path / "mine.jinja").write_text("{{ task }} {{ observation }}")
    run = ["train", "agent", "env.data=generated", "env.generator.train_games=8", f"env.prompt={file}", "eval.every=0"]
    run += [f"model.name={policy}", "run.rounds=1", "env.max_steps=1", "wandb.mode=disabled", "algorithm.name=grpo"]
    run += [f"run.dir={tmp_path}/run", "run.resume=true"]
    command(*run)
    file.write_text("{{ observation }}")
    assert "mine.jinja has changed since" in refusal(*run)
    assert (tmp_path / "run/prompt.jinja").read_text() == "{{ task }} {{ observation }}"
