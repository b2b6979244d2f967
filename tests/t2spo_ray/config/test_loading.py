from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.config_keys import with_keys
from t2spo_ray.config.loading import bundled, dump_config, load_config, parse_config
from t2spo_ray.errors import ConfigError

CLEAN = "extends: quickstart\nlearner:\n  lr: 1e-6\nwandb:\n  name: café\n"


def load(tmp_path, content):
    (path := tmp_path / "mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path)


@pytest.mark.parametrize("name", bundled())
def test_every_recipe_survives_being_saved(name, tmp_path):
    (tmp_path / "config.yaml").write_bytes(dump_config(load_config(name)))
    assert load_config(tmp_path / "config.yaml") == load_config(name)


@pytest.mark.parametrize("size", ["1.5b", "7b"])
def test_the_webshop_recipes_differ_from_alfworlds_as_verl_agents_do(size):
    changes = ["env.name=webshop", "env.max_steps=15", "rollout.max_prompt_tokens=4096", "learner.minibatch=64"]
    config = load_config(f"webshop-{size}")
    assert config == load_config(f"alfworld-{size}", changes)
    assert (config.held_out_split, config.env.webshop.shuffle) == ("test", "fixed")


@pytest.mark.parametrize("size", ["1.5B", "7B"])
def test_the_paper_scale_recipes_follow_verl_agent(size):
    config = load_config(f"alfworld-{size.lower()}")
    rollout, algorithm, learner = config.rollout, config.algorithm, config.learner
    assert (config.model.name, config.estimator.checkpoint) == (f"Qwen/Qwen2.5-{size}-Instruct", "tabpfn-v2")
    assert (config.env.max_steps, config.env.window, config.env.prompt, config.run.rounds) == (50, 2, "shared", 150)
    assert (rollout.tasks, rollout.group_size, rollout.temperature, rollout.constrained) == (16, 8, 1, False)
    assert (rollout.max_prompt_tokens, rollout.max_reply_tokens, rollout.engine) == (2048, 512, "vllm")
    assert (config.held_out_split, config.eval.every, config.eval.temperature) == ("valid_seen", 5, 0.4)
    assert (learner.lr, learner.weight_decay, learner.max_grad_norm, learner.minibatch) == (1e-6, 0.01, 1, 256)
    assert (algorithm.clip, algorithm.dual_clip, algorithm.entropy, algorithm.kl) == (0.2, 3, 0.001, 0.01)
    assert (algorithm.success_reward, algorithm.malformed_penalty, learner.lora.rank) == (10, 0.1, 0)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1e-6", '"1E-6"'),
        CLEAN.replace("learner:\n  lr", "learner.lr"),
        "---\n" + CLEAN + "credit:\n  # weight: 0\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content) == load_config("quickstart", ["learner.lr=1e-6", "wandb.name=café"])
    assert load(tmp_path, content).learner.lr == 1e-6


def test_overrides_are_typed_by_their_field_and_the_last_wins():
    overrides = ["run.rounds=1", "run.rounds=7", "algorithm.dual_clip=null", "rollout.constrained=False"]
    config = load_config("quickstart", [*overrides, "run.dir=007", "env.generator.task_types=[look,heat]"])
    assert (config.run.rounds, config.algorithm.dual_clip, config.rollout.constrained) == (7, None, False)
    assert (config.run.dir, config.env.generator.task_types) == ("007", ("look", "heat"))
    assert config.env.generator.receptacles == load_config().env.generator.receptacles


@pytest.mark.slow
@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1).map("runs/{}".format))
def test_text_stays_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.yaml"
    path.write_bytes(dump_config(load_config("quickstart", [f"run.dir={text}"])))
    assert load_config(path).run.dir == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("credit.wieght=0", r"unknown key credit.wieght. Did you mean credit.weight\?"),
        ("rolout.workers=2", r"unknown key rolout.workers. Did you mean rollout.workers\?"),
        ("seed=1", "Did you mean run.seed or env.generator.seed"),
        ("rollout.workers=0", "rollout.workers: bad value '0'.*greater than or equal to 1"),
        ("rollout.workers=1.5", "rollout.workers: .*integer"),
        ("rollout.engine=sglang", "rollout.engine: .*'vllm' or 'transformers'"),
        ("learner.lr=nan", "learner.lr: .*finite"),
        ("learner.lr=0,001", "learner.lr: .*number"),
        ("run.dir=", "run.dir: bad value ''"),
        ("run.rounds", "not of the form key=value"),
        ("credit=0", "credit is a section.*credit.weight"),
        ("env.generator.task_types=[pick", r"write a list as \[a,b\]"),
        ("env.generator.task_types=pick,look", r"write a list as \[a,b\]"),
        ("eval.split=train", "held-out"),
        ("rollout={engine: vllm, temperature: 3}", "no temperature above 2"),
        ("warmstart.steps=0", "tiny is built by the warm start"),
        ("estimator.history_rows=10", "credit would never start"),
        ("run.ray=false", "set rollout.workers=1"),
        ("rollout.staleness=-1", "greater than or equal to 0"),
        ("run.resume=true", "needs run.dir"),
        ("rollout.min_workers=2", "needs a rollout.max_workers"),
        ("rollout.max_workers=4", "takes up room"),
        ("rollout.gpus=2", "tensor parallel.*vllm"),
        ("rollout.transfer=nccl", "needs vLLM and the learner on GPUs"),
        ("run.shared_gpu=true", "needs as many rollout.workers"),
        ("learner={ranks: 2, gpus: 0.5}", "a GPU of its own"),
        ("learner.resources.GPU=1", "only custom resources"),
        ("env={name: mine.py, options: {api_key: abc}}", "environment variable"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config("quickstart", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run:\n\trounds: 3\n", "line 2"),
        ("run: {rounds: 3}\nrun: {seed: 1}\n", "duplicate key"),
        ("run: {rounds: true}\n", "run.rounds: .*true or false"),
        ("extends: mine.yaml\n", "extends itself"),
        ("extends: quikstart\n", r"Did you mean quickstart\?"),
        ("run: !!python/object/apply:os.getcwd []\n", "cannot read"),
        (CLEAN.encode("latin-1"), "cannot read"),
        ("", "must hold"),
        pytest.param("#" * 300_000, "limit", id="huge"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, content)


def test_the_manual_lists_the_keys_as_they_are():
    page = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    assert page == with_keys(page), "run: python -m scripts.config_keys"
    assert "| None |" not in page


@pytest.mark.parametrize("recipe", [None, *bundled()])
def test_only_the_papers_recipes_select_prior_labs_checkpoint(recipe):
    is_the_papers = bool(recipe and recipe.startswith(("alfworld-", "webshop-1", "webshop-7")))
    assert (load_config(recipe).estimator.checkpoint == "tabpfn-v2") == is_the_papers


def test_setting_one_key_of_credit_leaves_the_cautious_defaults_of_the_others():
    credit = load_config(None, ["credit.clip=2"]).credit
    assert (credit.clip, credit.weight, credit.gate_by) == (2, 0.1, "skill")


def test_options_and_texts_arrive_as_written_and_survive_being_saved(tmp_path):
    lines = ["run:", "  dir: 20261226_1200", "  rounds:\t1_000", "model.revision: 0123456", "wandb.name: 2026-12-26"]
    lines += ["env:", "  name: a.py", "  options: {odds: {1: 0.5}, a.txt: 1, run: null}"]
    (file := tmp_path / "mine.yaml").write_text("\n".join(lines))
    config = load_config(file, ["env.options.model=null", "env.options.files={b.txt: 2}", "wandb={project: 1.10}"])
    assert config.env.options == {"odds": {1: 0.5}, "a.txt": 1, "run": None, "model": None, "files": {"b.txt": 2}}
    assert (config.run.dir, config.run.rounds, config.model.revision) == ("20261226_1200", 1000, "0123456")
    assert (config.wandb.name, config.wandb.project) == ("2026-12-26", "1.10")
    file.write_bytes(dump_config(config))
    assert load_config(file) == parse_config(dump_config(config), "") == config


@pytest.mark.parametrize("override", ["rollout.tasks=1000000000", "rollout={tasks: 9999, group_size: 9999}"])
def test_a_round_past_the_limit_is_refused(override):
    with pytest.raises(ConfigError, match=r"262,?144"):
        load_config(None, [override])
