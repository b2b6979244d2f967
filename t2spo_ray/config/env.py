"""The `env` section."""

import re
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from t2spo_ray.config.base import Section, merge, names_a_file, names_a_function, split_file_name

TaskType = Literal["pick", "look", "clean", "heat", "cool", "pick_two"]
GoalKind = Literal["synthetic", "human"]
CatalogueName = Literal["small", "full"]

GENERATED = "generated"
"""The value of `env.data` that makes ALFWorld games in memory."""
BUILT_IN_ENVS = ("alfworld", "webshop")
ENV_NAME = re.compile(r"[\w-]+(:[^\s@?]+)?")
"""`NAME[:ARGUMENT]`. A URL there has no room for a key."""
WITH_VALIDATION = ("recall", "gym", "twx", "gem", "openenv", "textarena", "verifiers")
"""The bundled environments that are evaluated on their split `valid` during training."""
NOT_INHERITED = {"name", "options", "tasks", "reward", "reward_weights", "mix"}
"""The keys of `env` that are not the defaults of a mix's members."""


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


class TasksConfig(Section):
    """Tasks that are the rows of files."""

    train: str | None = None
    """A `.jsonl`, `.csv` or `.parquet` file, or a dataset of the Hub as `OWNER/NAME[:CONFIG[:SPLIT]]`."""
    valid: str | None = None
    """The validation tasks, in the same way. They choose the best checkpoint, and leave `test` for the final score."""
    test: str | None = None
    """The test tasks, in the same way. Without `valid`, they are evaluated during training."""

    @property
    def given(self) -> bool:
        return bool(self.train or self.valid or self.test)


class EnvConfig(Section):
    """The environment, and how its states are shown to the policy."""

    name: str = "alfworld"
    """`alfworld`, `webshop`, `recall`, `gym:ID`, `twx:GAME`, `gem:ID`, `textarena:ID`, `verifiers:ID`, `openenv:URL`,
    one that a package adds, or your own environment or agent as `FILE.py[:CLASS]`."""
    data: str | None = None
    """A folder or archive, or for ALFWorld `generated`. Unset: `ALFWORLD_DATA`, or where `t2spo data` puts it."""
    options: dict[str, Any] = Field({})
    """Keyword arguments for your own environment's class."""
    tasks: TasksConfig = TasksConfig()
    reward: str | tuple[str, ...] | None = None
    """`FILE.py:FUNCTION`, which scores `(row, reply)`, or a list of them. With the tasks' `prompt` it replaces
    `env.name`."""
    reward_weights: tuple[float, ...] = ()
    """The weight of each function in the sum. Unset: 1 for each."""
    success_threshold: float | None = None
    """An episode is a success if its score is at least this. Unset: only the task itself can say so."""
    mix: dict[str, dict[str, Any]] = Field({})
    """Several environments in place of `env.name`: for each name, its own `env` keys."""
    weight: float = Field(1.0, gt=0)
    """In a mix: an environment's share of the training tasks."""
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

    @model_validator(mode="before")
    @classmethod
    def _name_what_is_played(cls, given: Any) -> Any:
        """`reward` and `mix` replace the environment of a recipe, and are refused beside a user's own."""
        if not (isinstance(given, dict) and (given.get("reward") or given.get("mix"))):
            return given
        if names_a_file(str(given.get("name"))) or given.get("options") or (given.get("reward") and given.get("mix")):
            raise ValueError("set only one of env.name with its env.options, env.reward and env.mix")
        if given.get("mix"):
            return given | {"name": "mix"}
        return given | {"name": "prompts", "context": "conversation", "reply": "text"}

    @field_validator("reward")
    @classmethod
    def _check_reward(cls, reward: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        functions = [reward] if isinstance(reward, str) else reward or ()
        if not all(map(names_a_function, functions)):
            raise ValueError("name a function as FILE.py:FUNCTION, or several as [A.py:F,B.py:G]")
        if len({split_file_name(each)[1] for each in functions}) < len(functions):
            raise ValueError("each function is logged by its name, so give them different names")
        return reward

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not (names_a_file(name) or ENV_NAME.fullmatch(name)):
            raise ValueError("use a name such as alfworld, gem:ID or openenv:URL with no key in it, or a .py file")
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
        if self.mix:
            return any(member.is_chat for member in self.members().values())
        return self.context == "conversation" or self.reply == "tools" or self.system is not None

    @property
    def rewards(self) -> tuple[str, ...]:
        """The functions in `reward`."""
        return (self.reward,) if isinstance(self.reward, str) else self.reward or ()

    @property
    def has_validation(self) -> bool:
        """Whether it is known to have a split `valid`, which it does not train on."""
        if self.mix:
            return all(member.has_validation for member in self.members().values())
        return self.split != "valid" and bool(self.tasks.valid or self.name.partition(":")[0] in WITH_VALIDATION)

    @property
    def is_users(self) -> bool:
        """Whether it runs code from the user's own file."""
        return bool(self.reward or names_a_file(self.name))

    def members(self) -> dict[str, "EnvConfig"]:
        """The settings of each environment in the mix. Outside one, this is the only member, with an empty name."""
        found = {}
        for name, own in self.mix.items():
            if not re.fullmatch(r"\w+", name) or {"mix", "template_args"} & {*own}:
                raise ValueError(f"env.mix.{name} needs a name of one word, and can have no mix or template_args")
            try:
                found[name] = EnvConfig.model_validate(merge(self.model_dump(exclude=NOT_INHERITED), own))
            except ValidationError as error:
                first = error.errors()[0]
                raise ValueError(f"{'.'.join(['env.mix', name, *map(str, first['loc'])])}: {first['msg']}") from None
        return found or {"": self}

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and self.name in BUILT_IN_ENVS:
            raise ValueError(f"env.options is for an environment in a file, and {self.name} takes none; remove them")
        if self.reply == "tools" and self.name in BUILT_IN_ENVS:
            raise ValueError(f"{self.name} has no tools; set env.reply to tags or text")
        if self.tasks.given and not self.is_users:
            raise ValueError("env.tasks needs env.reward=FILE.py:FUNCTION, or your own class in env.name")
        if self.name == "prompts" and not (self.reward and self.tasks.given):
            raise ValueError("env.reward and env.tasks go together: the function scores replies to the rows' prompts")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise ValueError(
                f"env.reward_weights needs a number for each of env.reward's {len(self.rewards)} functions"
            )
        if self.name == "mix" and not self.mix:
            raise ValueError("env.name=mix needs env.mix")
        self.members()
        return self
