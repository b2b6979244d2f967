"""Tools that an environment offers to the policy."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from t2spo_ray.errors import ConfigError
from t2spo_ray.types import ToolSchema


class ToolError(Exception):
    """A bad call, raised by a tool. The step is malformed, and the policy reads the message as the result."""


@dataclass(frozen=True)
class Tool:
    """A tool with a schema of its own. A typed function needs none: `Tool.of` makes it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON schema of its arguments."""
    function: Callable[[dict[str, Any]], Any]
    """It takes the arguments as the policy wrote them."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Tool":
        """The tool that calls a function, once the arguments fit its type hints. Its docstring describes it."""
        model, parameters = _arguments(getattr(function, "__func__", function), inspect.ismethod(function))

        def call(arguments: dict[str, Any]) -> Any:
            try:
                checked = model.model_validate(arguments)
            except ValidationError as error:
                faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
                raise ToolError("; ".join(faults)) from None
            return function(**{str(field.alias): getattr(checked, name) for name, field in model.model_fields.items()})

        return cls(function.__name__, inspect.getdoc(function) or "", parameters, call)

    @property
    def schema(self) -> ToolSchema:
        """What the chat template shows of it."""
        described = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": described}


class _Untitled(GenerateJsonSchema):
    """Leaves out titles, which only repeat the names and cost tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@lru_cache(1024)
def _arguments(function: Callable[..., Any], bound: bool) -> tuple[type[BaseModel], dict[str, Any]]:
    """The model that checks a function's arguments, and its JSON schema."""
    try:
        hints = get_type_hints(function, include_extras=True)
        fields = {}
        for number, each in enumerate([*inspect.signature(function).parameters.values()][bound:]):
            if each.name not in hints or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise TypeError(f"`{each.name}` must be a named argument with a type hint")
            # By alias, since an argument may have a name that pydantic keeps for itself, such as `json`.
            default = ... if each.default is each.empty else each.default
            fields[f"argument_{number}"] = (hints[each.name], Field(default, alias=each.name))
        model = create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)  # type: ignore[call-overload]
        schema = model.model_json_schema(schema_generator=_Untitled)
    except (TypeError, NameError, AttributeError, PydanticUserError) as error:
        raise ConfigError(f"{getattr(function, '__name__', function)!s} cannot be a tool: {error}") from error
    return model, {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
