"""Applying profiles to the chat models inside a runnable's wrappers and fallbacks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from pydantic import BaseModel

from coldagent.config.keys import fold
from coldagent.errors import ConfigError
from coldagent.providers import formats
from coldagent.providers.profiles import GENERIC, profile_of

T = TypeVar("T")
_WRAPPED = "bound", "runnable", "default"
_FUNCTION_KEYS = {"function", "function_declarations", "input_schema", "parameters"}


def chat_models_in(model: object) -> Iterator[BaseChatModel]:
    """The chat models behind `bind`, `with_retry`, `with_fallbacks` and the like."""
    return (each for each, _ in _bound_models(model, {}))


def _bound_models(
    model: object, arguments: dict[str, Any]
) -> Iterator[tuple[BaseChatModel, dict[str, Any]]]:
    """Each with the call arguments that are bound to it."""
    if isinstance(model, BaseChatModel):
        yield model, arguments
    elif isinstance(model, Runnable):
        if isinstance(model, RunnableBindingBase):
            arguments = {**model.kwargs, **arguments}
        for inner in *map(vars(model).get, _WRAPPED), *vars(model).get("fallbacks", ()):
            yield from _bound_models(inner, arguments)


def rewired(model: T, connect: float | None = None) -> T:
    """`model` if it needs nothing, or else a shallow copy that uses our transport."""
    if isinstance(model, BaseChatModel):
        return profile_of(model).rewired(model, connect)  # type: ignore[no-any-return]
    if not isinstance(model, BaseModel):
        return model
    fields = vars(model)
    update = {name: rewired(fields[name], connect) for name in _WRAPPED if name in fields}
    if "fallbacks" in fields:
        update["fallbacks"] = [rewired(each, connect) for each in fields["fallbacks"]]
    return model.model_copy(update=update) if update else model


def with_tools(runnable: Any, schemas: Sequence[Any], **arguments: Any) -> Runnable[Any, Any]:
    """`bind_tools` inside the model's wrappers, which LangChain's own would drop or lack."""
    update: dict[str, Any]
    if isinstance(runnable, RunnableWithFallbacks):
        first, *others = (with_tools(each, schemas, **arguments) for each in runnable.runnables)
        update = {"runnable": first, "fallbacks": others}
    elif isinstance(runnable, RunnableBindingBase):
        kept = {key: value for key, value in runnable.kwargs.items() if key not in arguments}
        # Functions that were bound are replaced. Tools that the provider runs itself stay.
        hosted = [
            tool
            for tool in kept.pop("tools", None) or ()
            if isinstance(tool, dict) and not any(map(tool.get, _FUNCTION_KEYS))
            if tool not in schemas
        ]
        bound = with_tools(runnable.bound, [*hosted, *schemas], **arguments)
        update = {"bound": bound, "kwargs": kept}
    else:
        return _fit_for_tools(runnable, runnable.bind_tools(schemas, **arguments))
    return runnable.model_copy(update=update)  # type: ignore[no-any-return]


def _fit_for_tools(model: Any, bound: Runnable[Any, Any]) -> Runnable[Any, Any]:
    """Tools can change the API that is called, and can rule out the model's own reply format."""
    profile = profile_of(model)
    arguments = profile.arguments_for_tools(model, vars(bound).get("kwargs", {}))
    if arguments is not None:
        return bound.bind(**arguments) if arguments else bound
    given, without = profile.default_format(model)
    if not given or given.get("type") == "text" or profile.combines_format_with_tools(model):
        return bound
    told = formats.instruction(formats.schema_in(given))
    return formats.Instructed(bound=bound, kwargs=without, instruction=told)


def _format_arguments(
    model: Any, bound: dict[str, Any], response_format: dict[str, Any], with_tools: bool
) -> dict[str, Any]:
    profile, schema = profile_of(model), formats.schema_in(response_format)
    if not profile.takes_formats or (schema and not profile.can_express(schema)):
        return {}
    if with_tools and not profile.combines_format_with_tools(model):
        return {}
    return profile.format_arguments(model, bound, response_format, with_tools)


class Dialect:
    """A dialect is what a model and all its fallbacks can be sent."""

    def __init__(self, model: object) -> None:
        self._bound_models = list(_bound_models(model, {}))
        models = [each for each, _ in self._bound_models]
        self._model: Any = models[0]
        profiles = list(map(profile_of, models))
        # Fallbacks to another provider get nothing that only one of them would understand.
        shared = (p for p in profiles if all(isinstance(other, type(p)) for other in profiles))
        self.profile = next(shared, GENERIC)
        self._needs_cache_marks = all(profile_of(each).needs_cache_marks(each) for each in models)
        names = (getattr(self._model, name, None) for name in ("model_name", "model", "model_id"))
        self.model_name = next((n for n in names if isinstance(n, str)), type(self._model).__name__)

    def format_arguments(self, response_format: dict[str, Any], with_tools: bool) -> dict[str, Any]:
        """Call arguments that make the provider enforce a reply format, if it can."""
        first, *others = (
            _format_arguments(*each, response_format, with_tools) for each in self._bound_models
        )
        # Fallbacks are called with the same arguments.
        return first if self.profile.takes_formats and all(each == first for each in others) else {}

    def set_default_format(self, given: object) -> None:
        """Apply the `response_format` key to a model that was just built."""
        if isinstance(given, str) and fold(given) in ("json", "jsonobject", "text"):
            given = {"type": "text" if fold(given) == "text" else "json_object"}
        kind = given.get("type") if isinstance(given, Mapping) else None
        if not isinstance(given, dict) or kind not in ("text", "json_object", "json_schema"):
            raise ConfigError(
                "response_format: expected 'text', 'json', or a dict in OpenAI's json_schema form."
            )
        if kind == "text":
            return
        schema, arguments = formats.schema_in(given), self.format_arguments(given, with_tools=False)
        if not arguments or not self.profile.set_default_format(self._model, schema, arguments):
            raise ConfigError(
                "response_format: this provider cannot take it. Give the request a schema instead."
            )

    def cached(
        self, messages: list[BaseMessage], stable: int
    ) -> tuple[list[BaseMessage], dict[str, Any]]:
        """Ask for the first `stable` messages to be cached, if the provider needs asking."""
        if self._needs_cache_marks and stable:
            return self.profile.with_cache_marks(messages, stable)
        return messages, {}
