"""Takes a config to a finished run: check, connect, fetch, warm-start, train."""

import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from actors.backends.local import LocalBackend
from actors.backends.protocol import Backend
from actors.backends.stopping import StopSignal
from actors.driver import preflight
from actors.driver.trainer import Trainer
from actors.workers import Job, WarmstartActor, required_actors
from actors.workers.inputs import Inputs
from envs import EnvSpec
from envs.own import FileSpec
from t2spo_ray.config import Config, Resources, split_file_name
from t2spo_ray.config.loading import with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.estimator.checkpoint import licence_notice
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.monitoring.tracker import Tracker
from t2spo_ray.monitoring.wandb_log import WandbLog, wandb_mode
from t2spo_ray.runs import resume
from t2spo_ray.runs.folder import SCALE, WARMSTART, Manifest, Progress, RunFolder
from t2spo_ray.runs.warmstarts import copy_warm_start


def train(config: Config) -> str:
    """Train, and return the run folder. It is made only after every check has passed."""
    config, run = choose_folder(config)
    preflight.require_engine(config)
    algorithm = preflight.describe_algorithm(config)
    config, env_spec, tasks = preflight.load_env(config)
    held_out = preflight.checked_tasks(env_spec, config.held_out_split, config) if config.eval.every else []
    seed_episodes, mode, stop = (
        preflight.seed_episodes(config, env_spec, held_out),
        wandb_mode(config.wandb),
        StopSignal(),
    )
    with _hardware(config, required_actors(config)) as inputs, Terminal() as terminal, ExitStack() as stack:
        config, manifest = preflight.pin_models(config, estimator=algorithm_needs(config).estimator)
        wandb_id = stack.enter_context(
            _claiming(run, env_spec, tasks, config, manifest | {"algorithm": algorithm}, terminal)
        )
        terminal.describe(config, env_spec.facts(), len(tasks), len(held_out), mode)
        if notice := licence_notice([manifest]):
            terminal.say(f"licence: {notice}")
        for warning in [*env_spec.warnings(tasks, held_out), *preflight.warnings(config)]:
            terminal.warn(warning)
        job = Job(env_spec, config, run, inputs, seed_episodes)
        _warm_start(job, terminal)
        stack.enter_context(stop.listening(terminal.say))
        wandb = stack.enter_context(WandbLog(config, run, mode, wandb_id, terminal.warn))
        backend = stack.enter_context(closing(_backend(job, stop, terminal)))
        terminal.begin("loading models", config.run.rounds)
        Trainer(backend, tasks, held_out, config, run, Tracker(run, wandb, terminal), terminal, wandb_id).run()
        terminal.say(f"done: {run}")
    return str(run)


def warmstart(config: Config) -> str:
    """Only warm-start, and return the policy's folder."""
    if not config.warmstart.steps:
        raise ConfigError("warmstart.steps is 0, so there is nothing to do. Set it, such as warmstart.steps=200")
    config, run = choose_folder(config)
    config, env_spec, tasks = preflight.load_env(config)
    with _hardware(config, {"learner": (1, config.learner)}) as inputs, Terminal() as terminal:
        config, manifest = preflight.pin_models(config, estimator=False)
        with _claiming(run, env_spec, tasks, config, manifest, terminal):
            _warm_start(Job(env_spec, config, run, inputs), terminal)
        terminal.say(f"done. Train from it with: {shlex.quote(f'model.name={run}/{WARMSTART}')} warmstart.steps=0")
    return f"{run}/{WARMSTART}"


def _backend(job: Job, stop: StopSignal, terminal: Terminal) -> Backend[Any]:
    if not job.config.run.ray:
        return LocalBackend(job, stop)
    from actors.backends.ray.backend import RayBackend

    return RayBackend(job, stop, terminal.say)


@contextmanager
def _hardware(config: Config, needs: Mapping[str, tuple[int, Resources]]) -> Iterator[Inputs]:
    """A context with the hardware that the actors need. It gives the files that nodes may have to copy."""
    if not config.run.ray:
        preflight.require_local_gpu(config, [*needs])
        yield Inputs("", {})
        return
    from actors.backends.ray import cluster, internals

    with cluster.connect():
        cluster.require_resources(needs)
        internals.ask_for_time_to_stop(config.run.stop_seconds)
        yield Inputs.of(config)


def choose_folder(config: Config) -> tuple[Config, RunFolder]:
    """The config with `run.dir` filled in, and that folder. One that the run could not use is refused at once."""
    run = RunFolder(config.run.dir or f"runs/{datetime.now():%Y%m%d-%H%M%S}")
    config = with_settings(config, {"run.dir": str(run)})
    if not (config.run.resume and run.manifest()):
        run.require_unused()
    elif saved := run.config():
        config = resume.with_saved_defaults(resume.with_saved_revisions(config, saved), saved, run.manifest() or {})
        resume.checked_changes(config, saved)
        if run.lacks_its_checkpoints() and "checkpoints" not in config.run.accept_changes:
            raise ConfigError(
                f"cannot resume: {run} had checkpoints and now has none, so its episodes and metrics would be erased. "
                "Put checkpoints/ back, or to start again from round 0 add run.accept_changes=[checkpoints]"
            )
        if (reached := run.latest().round) > config.run.rounds:
            raise ConfigError(f"run.rounds is {config.run.rounds}, but {run} has reached round {reached}. Raise it")
    return config, run


@contextmanager
def _claiming(
    run: RunFolder, env_spec: EnvSpec, tasks: Sequence[str], config: Config, manifest: Manifest, terminal: Terminal
) -> Iterator[str]:
    """A context that locks the run folder and describes this job in it. It gives the run's id in wandb."""
    manifest |= {"env": preflight.describe_env(env_spec, tasks)}
    with run.store.locked():
        if config.run.resume and (first := run.manifest()):
            resumes = first.get("resumes", [])
            resume.require_same_contents(manifest, [first, *resumes][-1], config)
            changes, round = resume.checked_changes(config, run.config() or config), run.latest().round
            manifest = first | {"resumes": [*resumes, {"round": round, "changes": changes, **manifest}]}
            terminal.resuming(round, changes)
        else:
            run.require_unused()
            manifest |= {"wandb_id": secrets.token_hex(6), "defaults": resume.DEFAULTS}
        run.describe(config, manifest)
        run.store.remove(SCALE)
        sources = {"env.py": env_spec.source} if isinstance(env_spec, FileSpec) else {}
        if env_spec.prompt_source is not None:
            sources["prompt.jinja"] = env_spec.prompt_source.encode()
        if "sha256" in manifest.get("algorithm", ()):
            sources["algorithm.py"] = Path(split_file_name(config.algorithm.name)[0]).read_bytes()
        for name, source in sources.items():
            if run.store.read(name) != source:
                resumes = len(manifest.get("resumes", ()))
                run.store.write(name.replace(".", f"-{resumes}.") if resumes else name, source)
        terminal.say(f"run folder: {run}")
        if "/runtime_resources/" in str(run):
            terminal.warn("the run folder is in Ray's temporary copy of the working folder. Give run.dir a full path")
        yield manifest["wandb_id"]


def _warm_start(job: Job, terminal: Terminal) -> None:
    """Make the warm start, unless the run has none or has it already."""
    config = job.config
    if not config.warmstart.steps or job.run.progress(WARMSTART):
        return
    if config.run.warmstart_from:
        copy_warm_start(source := RunFolder(config.run.warmstart_from), job.run)
        terminal.say(f"warm start: copied from {source}")
        return
    if config.run.ray:
        from actors.backends.ray.warmstart import warm_start_in_actor

        warm_start_in_actor(job, terminal)
        return
    with job.run.new_checkpoint(WARMSTART, Progress()) as draft:
        actor = WarmstartActor(job, config.learner, config.learner.threads)
        terminal.warm_start(actor.train(draft), config.warmstart.steps)
