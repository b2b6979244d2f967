"""Takes a config to a finished run: check, connect, fetch, warm-start, train."""

import secrets
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from actors.backends.local import LocalBackend
from actors.backends.protocol import Backend
from actors.backends.stopping import StopSignal, no_silent_exit
from actors.driver import preflight
from actors.driver.manifest import describe_algorithm, describe_env, pin_models
from actors.driver.trainer import Trainer
from actors.driver.user_files import fingerprints, watching_files
from actors.rollout.engines.support import require_vllm
from actors.rollout.loop import outside_running_loop
from actors.rollout.splits import with_validation
from actors.workers import Job, WarmstartActor, required_actors
from envs import EnvSpec
from t2spo_ray.config import Config, Resources, names_a_file, split_file_name
from t2spo_ray.config.loading import refuse_secrets, with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.estimator.checkpoint import licence_notice
from t2spo_ray.monitoring.best import describe_best
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.monitoring.tracker import Tracker
from t2spo_ray.monitoring.wandb_log import WandbLog, wandb_mode
from t2spo_ray.runs import resume
from t2spo_ray.runs.folder import EVALUATION, SCALE, WARMSTART, Manifest, Progress, RunFolder, unique_name
from t2spo_ray.runs.warmstarts import copy_warm_start
from t2spo_ray.text import redacted


@no_silent_exit()
@outside_running_loop()
def train(config: Config) -> str:
    """Train, and return the run folder. It is made only after every check has passed."""
    config, run = choose_folder(config)
    require_vllm(config)
    preflight.require_tensorboard(config)
    with watching_files() as algorithm_files:
        needs = preflight.load_needs(config)
    with watching_files() as env_files:
        config, env_spec, splits = preflight.load_env(config)
    seed_episodes = preflight.seed_episodes(config, env_spec, splits.held_out)
    mode = wandb_mode(config.wandb)
    stop = StopSignal(at_once=True)
    with _hardware(config, required_actors(config)), Terminal() as terminal, ExitStack() as stack:
        stack.enter_context(stop.listening(terminal.say))  # only now, since Ray sets handlers of its own as it starts
        preflight.require_compilers(config, terminal.say)
        config, manifest = pin_models(config, estimator=needs.estimator)
        config = preflight.with_prompt_limit(config, terminal.say)
        room = preflight.require_room(config, run, terminal.say)
        manifest |= {"algorithm": describe_algorithm(config), "env": describe_env(env_spec, splits)}
        manifest["files"] = fingerprints(config, env_files, algorithm_files)
        wandb_id = stack.enter_context(_claiming(run, env_spec, config, manifest, terminal))
        terminal.describe(config, env_spec.facts(), len(splits.train), len(splits.held_out), mode)
        if len(splits.listed) > len(splits.train):
            terminal.say(f"{len(splits.listed) - len(splits.train)} tasks are in both splits, and are only held out")
        terminal.say(f"room: {room}")
        if notice := licence_notice([manifest]):
            terminal.say(f"licence: {notice}")
        for warning in [*env_spec.warnings(splits.train, splits.held_out), *preflight.warnings(config)]:
            terminal.warn(warning)
        job = Job(config, run, env_spec.sources, seed_episodes)
        _warm_start(job, terminal)
        stop.at_once = False
        wandb = stack.enter_context(WandbLog(config, run, mode, wandb_id, terminal.warn))
        backend = stack.enter_context(closing(_backend(job, stop, terminal)))
        terminal.begin("loading models", config.run.rounds)
        tracker = Tracker(run, wandb, terminal, config)
        Trainer(backend, splits, config, run, tracker, terminal, wandb_id, stop).run()
        if config.run.rounds and (best := run.best()) is not None:
            terminal.say(describe_best(run, best))
        terminal.say(f"done: {run}")
    return str(run)


@no_silent_exit()
def warmstart(config: Config) -> str:
    """Only warm-start, and return the policy's folder."""
    config, run = choose_folder(config)
    if not (config.warmstart.steps or config.warmstart.data):
        raise ConfigError("warmstart.steps is 0, so there is nothing to do. Set it, such as warmstart.steps=200")
    with watching_files() as env_files:
        config, env_spec, splits = preflight.load_env(config)
    stop = StopSignal(at_once=True)
    with _hardware(config, {"learner": (1, config.learner)}), Terminal() as terminal, stop.listening(terminal.say):
        preflight.require_compilers(config, terminal.say, ["learner"])
        config, manifest = pin_models(config, estimator=False)
        config = preflight.with_prompt_limit(config, terminal.say)
        manifest |= {"env": describe_env(env_spec, splits), "files": fingerprints(config, env_files, set())}
        with _claiming(run, env_spec, config, manifest, terminal):
            _warm_start(Job(config, run, env_spec.sources), terminal)
        settings = [f"model.name={run}/{WARMSTART}", "warmstart.steps=0"]
        if config.warmstart.data:
            settings.append("warmstart.data=null")
        terminal.say(f"done. Train from it with: {shlex.join(settings)}")
    return f"{run}/{WARMSTART}"


def choose_folder(config: Config) -> tuple[Config, RunFolder]:
    """The config to run with, and its folder. One that the run could not use is refused at once."""
    run = RunFolder(config.run.dir or f"runs/{unique_name()}")
    if "/runtime_resources/" in str(run):
        raise ConfigError(
            f"run.dir: {run} is in Ray's temporary copy of the working folder, which Ray deletes. "
            "Set run.dir to an absolute path that every node shares, or to s3://BUCKET/FOLDER"
        )
    config = with_settings(config, {"run.dir": str(run)})
    manifest = run.manifest() if config.run.resume else None
    saved = run.config() if manifest else None
    if not manifest:
        run.require_unused()
        config = with_validation(config)
    elif EVALUATION in manifest:
        raise ConfigError(f"run.dir: {run} holds an evaluation, and no run to resume. Choose another folder")
    elif saved:
        config = resume.resumed_config(config, saved, manifest)
        if not run.leftovers():
            _require_resumable(run, config, saved, manifest)
    refuse_secrets(config.model_dump())
    return config, run


def _require_resumable(run: RunFolder, config: Config, saved: Config, manifest: Manifest) -> None:
    reached = run.latest().round
    changes = resume.checked_changes(config, saved)
    # What `env.data` names may have moved, and has a hash of its own.
    played = {} if "env.data" in changes else run.environments(run.checkpoint(reached)).get("files", {})
    resume.require_same_files(manifest, played, changes, config)
    if run.lacks_its_checkpoints() and "checkpoints" not in config.run.accept_changes:
        raise ConfigError(
            f"cannot resume: {run} had checkpoints and now has none, so its episodes and metrics would be erased. "
            "Put checkpoints/ back, or to start again from round 0 add run.accept_changes=[checkpoints]"
        )
    if reached > config.run.rounds:
        raise ConfigError(f"run.rounds is {config.run.rounds}, but {run} has reached round {reached}. Raise it")


def _backend(job: Job, stop: StopSignal, terminal: Terminal) -> Backend:
    if not job.config.run.ray:
        return LocalBackend(job, stop)
    from actors.backends.ray.backend import RayBackend

    return RayBackend(job, stop, terminal.say)


@contextmanager
def _hardware(config: Config, needs: Mapping[str, tuple[int, Resources]]) -> Iterator[None]:
    """A context with the hardware that the actors need."""
    if not config.run.ray:
        preflight.require_local_gpu(config, [*needs])
        yield
        return
    from actors.backends.ray import cluster, internals

    with cluster.connect():
        cluster.require_resources(needs)
        internals.ask_for_time_to_stop()
        yield


@contextmanager
def _claiming(
    run: RunFolder, env_spec: EnvSpec, config: Config, manifest: Manifest, terminal: Terminal
) -> Iterator[str]:
    """A context that locks the run folder and describes this job in it. It gives the run's id in wandb."""
    sources = {**env_spec.sources}
    for file, name in {"algorithm.py": config.algorithm.name, "loss.py": config.algorithm.loss}.items():
        if names_a_file(name):
            sources[file] = Path(split_file_name(name)[0]).expanduser().read_bytes()
    with run.store.locked():
        for name in run.leftovers():
            run.store.remove(name)
        first = run.manifest() if config.run.resume else None
        if first:
            resumes = first.get("resumes", [])
            resume.require_same_contents(manifest, [first, *resumes][-1], config)
            changes = resume.checked_changes(config, run.config() or config)
            round = run.latest().round
            manifest = first | {"resumes": [*resumes, {"round": round, "changes": changes, **manifest}]}
            terminal.resuming(round, changes)
        else:
            run.require_unused()
            manifest = manifest | {"wandb_id": secrets.token_hex(6), "sources": [*sources]}
        run.describe(config, manifest)
        run.store.remove(SCALE)
        for name, content in sources.items():
            source = redacted(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            if run.store.read(name) != source:
                resumes = len(manifest.get("resumes", ()))
                run.store.write(name.replace(".", f"-{resumes}.") if resumes else name, source)
        terminal.say(f"run folder: {run}")
        yield manifest["wandb_id"]


def _warm_start(job: Job, terminal: Terminal) -> None:
    """Make the warm start, unless the run has none or has it already."""
    config = job.config
    if not config.warmstart.steps or job.run.progress(WARMSTART):
        return
    if config.run.warmstart_from:
        source = RunFolder(config.run.warmstart_from)
        copy_warm_start(source, job.run)
        terminal.say(f"warm start: copied from {source}")
        return
    if config.run.ray:
        from actors.backends.ray.warmstart import warm_start_in_actor

        warm_start_in_actor(job, terminal)
        return
    with job.run.new_checkpoint(WARMSTART, Progress()) as draft:
        actor = WarmstartActor(job, config.learner, config.learner.threads)
        terminal.warm_start(actor.train(draft), config.warmstart.steps)
