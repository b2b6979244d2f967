import pytest

import envs
from actors.rollout.splits import Splits
from t2spo_ray.config.loading import dump_config, load_config, parse_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.metrics import outcome_metrics
from tests.chats import call, play, play_config
from tests.commands import ROOT

MIX = [
    f"env.mix.sums={{name: {ROOT}/examples/calculator.py, context: conversation, reply: tools, max_steps: 2}}",
    "env.mix.sums.options.largest=9",
    "env.mix.rooms={name: alfworld, data: generated, generator: {train_games: 6, eval_games: 6}, weight: 3}",
    "env.max_steps=3",
]


def test_each_environment_has_its_own_splits_prompts_limits_and_score():
    config = load_config("agent", MIX)
    assert parse_config(dump_config(config), "") == config
    spec = envs.load(config.env)
    splits = Splits.of(spec, config)
    assert {name: len(tasks) for name, tasks in splits.by_env.items()} == {"sums": 76, "rooms": 6}
    assert envs.load(config.env, spec.sources).members["sums"].sources == spec.members["sums"].sources != {}

    def reply(prompt):
        return call("add", '{"a": 1, "b": 1}') if "<tools>" in prompt else "<think>.</think><action>look</action>"

    episodes, _ = play_config(config, reply, splits.held_out)
    assert [episode.assignment.task for episode in episodes] == splits.held_out
    played = {(each.task_type.partition(".")[0], tuple(step.action for step in each.steps)) for each in episodes}
    assert played == {("sums", ("add(a=1, b=1)",) * 2), ("rooms", ("look",) * 3)}
    assert {"eval/score_sums", "eval/score_rooms", "eval/success_rooms.pick"} < {*outcome_metrics("eval", episodes)}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.mix.sums.max_step=2", "env.mix.sums.max_step"),
        ("env.mix.a-b.name=recall", "one word"),
        ("env.name=a.py", "only one"),
    ],
)
def test_a_bad_member_is_refused_by_its_name(setting, message):
    with pytest.raises(ConfigError, match=message):
        load_config("agent", [*MIX, setting])


def test_an_episode_may_have_no_tools(tmp_path):
    source = (ROOT / "examples/calculator.py").read_text().replace("return [self.add]", "return []")
    (tmp_path / "bare.py").write_text(source)
    (episode,), engine = play(tmp_path / "bare.py", ["It is 2."], "env.reply=tools", task="1 + 1")
    assert episode.success
    assert "tools" not in engine.chat.tokenizer.decode(engine.requests[0].prompt.ids)
