"""A value means the same on the command line as in a file, and none is a secret."""

import pytest

from actors.driver.launch import choose_folder
from t2spo_ray.config import Config
from t2spo_ray.config.loading import dump_config, load_config, parse_config
from t2spo_ray.errors import ConfigError

FREE = ["env.options", "env.template_args", "algorithm.options"]


def both_ways(tmp_path, key, text):
    (tmp_path / "mine.yaml").write_text(f"extends: chat\n{key}: {text}")
    return [lambda: load_config("chat", [f"{key}={text}"]), lambda: load_config(tmp_path / "mine.yaml")]


@pytest.mark.slow
@pytest.mark.parametrize("section", FREE)
@pytest.mark.parametrize(
    ("text", "value"),
    [("false", False), ("True", True), ("3", 3), ("1e-3", 0.001), ("null", None), ("'no'", "no"), ("[1, a]", [1, "a"])],
)
def test_a_free_option_has_one_meaning_and_keeps_it_when_stored(tmp_path, section, text, value):
    for load in both_ways(tmp_path, f"{section}.x", text):
        for config in (load(), parse_config(dump_config(load()), "config.yaml")):
            found = getattr(getattr(config, section.split(".")[0]), section.split(".")[1])["x"]
            assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("section", FREE)
@pytest.mark.parametrize("text", ["no", "Off", "yes", "{deep: [on]}"])
def test_a_word_that_may_be_a_flag_is_refused_among_free_options(tmp_path, section, text):
    for load in both_ways(tmp_path, f"{section}.x", text):
        with pytest.raises(ConfigError, match=r"could be a text or a flag\. Write true or false"):
            load()


def test_a_key_with_a_type_reads_such_a_word_as_meant(tmp_path):
    assert [load().rollout.constrained for load in both_ways(tmp_path, "rollout.constrained", "no")] == [False] * 2
    assert [load().wandb.name for load in both_ways(tmp_path, "wandb.name", "no")] == ["no"] * 2


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("env.options.client", "{api_key: plum-7731}"),
        ("env.options.servers", "[{Authorization: plum-7731}]"),
        ("env.options.token", "plum-7731"),
        ("algorithm.options.secret", "plum-7731"),
        ("env.template_args.db.password", "plum-7731"),
        ("env.options.url", "postgres://me:plum-7731@host/db"),
        ("env.data", "https://host/tasks?access_token=plum-7731"),
        ("env.name", "openenv:http://plum-7731@host"),
        ("env.options.header", "Bearer plum-7731"),
    ],
)
def test_a_secret_is_refused_and_not_repeated(tmp_path, key, text):
    for load in both_ways(tmp_path, key, text):
        with pytest.raises(ConfigError, match="looks like a secret") as refusal:
            load()
        assert "plum" not in str(refusal.value)


def test_a_secret_in_a_config_from_python_is_refused_before_a_folder_exists(tmp_path):
    with pytest.raises(ConfigError, match="looks like a secret"):
        choose_folder(Config(run={"dir": str(tmp_path / "run")}, env={"name": "recall", "options": {"token": "plum"}}))


def test_names_that_only_resemble_a_secret_pass():
    given = {"max_tokens": 5, "eos_token": "x", "key": "brass", "use_token": False, "url": "http://host/a?page=2"}
    assert load_config("chat", [f"env.options={given}"]).env.options == given
