"""The `env` section."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from t2spo_ray.config.base import Section, names_a_file

TaskType = Literal["pick", "look", "clean", "heat", "cool", "pick_two"]
GoalKind = Literal["synthetic", "human"]
CatalogueName = Literal["small", "full"]

GENERATED = "generated"
"""The value of `env.data` that makes ALFWorld games in memory."""
BUILT_IN_ENVS = ("alfworld", "webshop")
BUNDLED_ENV = re.compile(r"recall|gem:\S+|openenv:https?://[^\s@?]+")
"""The names of the bundled classes, which take options as a user's class does."""


class GeneratorConfig(Section):
    """The games that `env.data=generated` makes."""

    seed: int = Field(0, ge=0)
    """Decides the games. Separate from `run.seed`, so that runs share their held-out games."""
    receptacles: int = Field(8, ge=4, le=100)
    """Room size."""
    objects: int = Field(8, ge=1, le=200)
    """Objects in a room. `look` and `pick_two` games get the 2 that they need."""
    task_types: tuple[TaskType, ...] = Field(("pick", "look", "clean", "heat", "cool", "pick_two"), min_length=1)
    """The task types to generate, in equal shares."""
    train_games: int = Field(2000, ge=1, le=100_000)
    """Games in `train`."""
    eval_games: int = Field(128, ge=1, le=100_000)
    """Games in each held-out split."""


class WebShopConfig(Section):
    """WebShop's catalogue and goals."""

    catalogue: CatalogueName | None = None
    """1,000 products or 1.18 million. Unset: the one that `env.data` holds, or the small one in the default folder."""
    goals: GoalKind = "synthetic"
    """Instructions from templates, or written by people. The small catalogue has too few of those to train on."""
    shuffle: Literal["fixed", "verl-agent"] = "fixed"
    """One shuffle with held-out splits, or verl-agent's one for each worker, which holds nothing out."""
    seed: int = Field(0, ge=0, lt=2**31)
    """verl-agent's `env.seed`. The fixed shuffle ignores it."""


class EnvConfig(Section):
    """The environment, and how its states are shown to the policy."""

    name: str = "alfworld"
    """`alfworld`, `webshop`, `recall`, `gem:ID`, `openenv:URL`, or your environment or agent, as `FILE.py[:CLASS]`."""
    data: str | None = None
    """A folder or archive, or for ALFWorld `generated`. Unset: `ALFWORLD_DATA`, or where `t2spo data` puts it."""
    options: dict[str, Any] = Field({})
    """Keyword arguments for your own environment's class."""
    engine: Literal["native", "textworld"] = "native"
    """For ALFWorld: our Python engine, or the `alfworld` package."""
    processes: int = Field(2, ge=1)
    """Worker processes of the `textworld` engine in each rollout actor."""
    split: str = "train"
    """The split to train on."""
    max_steps: int = Field(50, ge=1)
    """Steps after which an episode is cut off."""
    context: Literal["window", "conversation"] = "window"
    """What the policy reads: one message with the last `window` steps, or the whole episode as a chat."""
    reply: Literal["tags", "text", "tools"] = "tags"
    """What the environment gets of a reply: the command in its action tags, all its text, or its tool calls."""
    system: str | None = None
    """A system prompt."""
    template_args: dict[str, Any] = Field({})
    """Arguments for the model's chat template, such as `enable_thinking`."""
    prompt: str = "full"
    """`full` gives instructions and commands. `shared` says the same, with what stays the same first, which is cheaper
    to train on. `compact` is for a warm-started policy, and `FILE.jinja` is your own."""
    window: int = Field(2, ge=0)
    """Earlier steps shown in the prompt."""
    generator: GeneratorConfig = GeneratorConfig()
    webshop: WebShopConfig = WebShopConfig()

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in BUILT_IN_ENVS and not names_a_file(name) and not BUNDLED_ENV.fullmatch(name):
            raise ValueError(
                "use alfworld, webshop, recall, gem:ID, openenv:URL with no key in it, or the path of a .py file"
            )
        return name

    @field_validator("prompt")
    @classmethod
    def _check_prompt(cls, prompt: str) -> str:
        if prompt not in ("full", "shared", "compact") and not prompt.endswith(".jinja"):
            raise ValueError("use full, shared, compact, or the path of a .jinja file")
        return prompt

    @property
    def is_chat(self) -> bool:
        """Whether a prompt is more than one message of a user, so that the model needs a chat template."""
        return self.context == "conversation" or self.reply == "tools" or self.system is not None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and self.name in BUILT_IN_ENVS:
            raise ValueError(f"env.options is for an environment in a file, and {self.name} takes none; remove them")
        if self.reply == "tools" and self.name in BUILT_IN_ENVS:
            raise ValueError(f"{self.name} has no tools; set env.reply to tags or text")
        return self
