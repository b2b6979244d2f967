"""The `rollout` and `eval` sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t2spo_ray.config.base import Resources, Section

MAX_WORKERS = 4096
MAX_EPISODES = 1 << 18
PLAIN_PROMPT_TOKENS = 2048


class VllmConfig(Section):
    """Settings that are passed to vLLM."""

    gpu_memory_utilization: float = Field(0.8, gt=0, le=1)
    """The share of its GPU's memory that an engine takes. If several may share one, at most 0.9 of `rollout.gpus`."""
    max_num_batched_tokens: int = Field(8192, ge=1)
    """On a GPU, the most tokens in one of vLLM's steps. It is raised to `rollout.concurrency`."""
    max_cudagraph_capture_size: int = Field(2048, ge=1)
    """Steps of up to this many tokens run as CUDA graphs. Most steps take in a new prompt, so they need hundreds."""
    cpu_cache_gib: int = Field(1, ge=1)
    """The size of the KV cache on a CPU."""
    cpu_compile: bool = False
    """Compile the model on a CPU. That needs a C++ compiler, and adds minutes to an engine's first start."""
    enforce_eager: bool = False
    """On a GPU, skip compilation and CUDA graphs."""


class RolloutConfig(Resources):
    """The rollout workers, and how episodes are sampled."""

    workers: int = Field(1, ge=1, le=MAX_WORKERS)
    """Rollout actors, each with an engine. `t2spo scale` changes their number in a running job."""
    min_workers: int | None = Field(None, ge=1)
    """With `max_workers`, in place of `workers`: how many the job needs to start. Unset: 1."""
    max_workers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    """The job asks Ray for this many, and uses as many as the cluster has room for at any time."""
    gpus: float = Field(0, ge=0)
    """GPUs for each actor; a fraction shares one. Over several, vLLM runs tensor parallel."""
    transfer: Literal["auto", "objects", "nccl", "ipc"] = "auto"
    """How weights reach the engines. `auto`: for vLLM, `ipc` on a shared GPU and `nccl` on its own; else `objects`."""
    engine: Literal["vllm", "transformers"] = "vllm"
    """What samples the replies."""
    tasks: int = Field(16, ge=1, le=MAX_EPISODES)
    """Tasks in a round, which may have 262,144 episodes."""
    group_size: int = Field(8, ge=1, le=MAX_EPISODES)
    """Episodes on each task."""
    task_choice: Literal["all", "unsolved"] = "all"
    """`all` goes through the tasks in turn. `unsolved` mostly skips a task whose last groups all succeeded."""
    refills: int = Field(0, ge=0)
    """DAPO's dynamic sampling: up to this many times in a round, groups that tie are replaced by new tasks."""
    temperature: float = Field(1.0, ge=0.01)
    """The sampling temperature in training. There is no top-p or top-k."""
    constrained: bool = False
    """Sample only `<action>COMMAND</action>` with an admissible command, in place of free text."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """An episode is cut off before a longer prompt, or set aside if that is its first. No text is cut. Unset: what the
    model's context leaves beside a reply, halved down to 2,048 until the run fits its GPUs and vLLM's cache."""
    max_reply_tokens: int = Field(512, ge=1)
    """A free-text reply ends here."""
    concurrency: int = Field(128, ge=1)
    """Episodes in play at once in each actor."""
    isolate_agents: bool = False
    """Give each agent a process of its own from the start, and not only once one is seen to need it."""
    staleness: int = Field(0, ge=0, le=64)
    """Async, off-policy rollout: the most rounds that it may run ahead of the learner. 0 is on-policy."""
    retries: int = Field(3, ge=0)
    """How often a task is played again after its environment crashed, or killed a worker that had no other task."""
    retry_seconds: float = Field(1, ge=0)
    """The wait after an outside service has failed. It triples with each retry, and is at least any `Retry-After`."""
    max_set_aside: float = Field(0.25, ge=0, lt=1)
    """The share of a round's episodes that may be left out, as they kept crashing or had no prompt that fits."""
    max_errors: float = Field(0.7, ge=0, le=1)
    """The share of a round's episodes that may end in an error after a reply. More points to a bug."""
    hang_seconds: float = Field(600, gt=0)
    """A step that takes this long is given up, and a worker that finishes none for this long is replaced."""
    start_seconds: float = Field(1800, gt=0)
    """A worker that has a node and takes this long to load its model is replaced."""
    vllm: VllmConfig = VllmConfig()

    @property
    def prompt_tokens(self) -> int:
        """`max_prompt_tokens`, which the driver sets for the actors; or the limit for a model of unknown context."""
        return self.max_prompt_tokens or PLAIN_PROMPT_TOKENS

    @property
    def worker_range(self) -> tuple[int, int]:
        """The fewest and the most rollout workers."""
        return (self.min_workers or 1, self.max_workers) if self.max_workers else (self.workers, self.workers)

    @property
    def gpu_memory_share(self) -> float:
        """The share of its GPU's memory that a vLLM engine takes."""
        asked = self.vllm.gpu_memory_utilization
        return min(asked, 0.9 * self.gpus) if self.gpus < 1 < self.worker_range[1] else asked

    @model_validator(mode="after")
    def _a_round_is_bounded(self) -> Self:
        if self.tasks * self.group_size > MAX_EPISODES:
            raise ValueError(
                f"rollout.tasks times rollout.group_size is over {MAX_EPISODES:,}, the most episodes in a round"
            )
        return self

    @model_validator(mode="after")
    def _groups_can_differ(self) -> Self:
        if self.refills and self.group_size == 1:
            raise ValueError("rollout.refills replaces groups that tie, as a group of one always does. Set it to 0")
        return self

    @model_validator(mode="after")
    def _workers_can_be_placed(self) -> Self:
        least, most = self.worker_range
        if (self.min_workers and not self.max_workers) or least > most:
            raise ValueError("rollout.min_workers needs a rollout.max_workers that is at least as large")
        if least < most and not self.demand:
            raise ValueError(
                "rollout.max_workers follows the cluster's size only if a worker takes up room in it; "
                "set rollout.gpus, rollout.cpus or rollout.resources"
            )
        if self.gpus > 1 and (self.gpus % 1 or self.engine != "vllm"):
            raise ValueError("rollout.gpus above 1 is tensor parallel, which needs whole GPUs and rollout.engine=vllm")
        return self


class EvalConfig(Section):
    """Evaluation on held-out tasks."""

    every: int = Field(5, ge=0)
    """Rounds between evaluations. Round 0 and the last round are evaluated too; 0 turns all off."""
    split: str | None = None
    """The held-out split. Unset: in training, [any validation split](workflow.md#5-choose-the-checkpoint), such as
    ALFWorld's `valid_seen`; and else `test`."""
    patience: int | None = Field(None, ge=1)
    """Early stopping: end the run after this many evaluations in a row with no new best."""
    samples: int = Field(1, ge=1, le=1024)
    """Episodes on each task, k. `eval/success` is then avg@k, and `eval/pass_at_k` is logged too."""
    temperature: float = Field(0.4, ge=0)
    """The sampling temperature; 0 is greedy."""
