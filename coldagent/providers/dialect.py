"""The few things that a turn must ask of each provider in its own way."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from coldagent.config.keys import fold
from coldagent.errors import ConfigError
from coldagent.messages import blocks_of, with_content
from coldagent.providers import formats
from coldagent.providers.catalog import refuse

CACHE_MARKER = {"type": "ephemeral"}
WRAPPED = "bound", "runnable", "default"
_FUNCTION_KEYS = {"function", "function_declarations", "input_schema", "parameters"}
_NOT_IN_RESPONSES_API = "stop", "seed", "presence_penalty", "frequency_penalty"
_FAMILIES = {
    "BaseChatOpenAI": "openai",
    "ChatAnthropic": "anthropic",
    "ChatGoogleGenerativeAI": "gemini",
    "ChatMistralAI": "mistral",
    "ChatOllama": "ollama",
}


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
        for inner in *map(vars(model).get, WRAPPED), *vars(model).get("fallbacks", ()):
            yield from _bound_models(inner, arguments)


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
    family = family_of(model)
    without: dict[str, Any]
    if family == "openai":
        body = dict(model.extra_body or {})
        given, without = body.pop("response_format", None), {"extra_body": body}
        if _uses_responses_api(model, vars(bound).get("kwargs", {})):
            refuse_for_responses_api(model, f", which {model.model_name} uses for tools,")
            return bound.bind(response_format=given, **without) if given else bound
    elif family == "mistral":
        given = model.model_kwargs.get("response_format")
        without = {"response_format": {"type": "text"}}
    elif family == "gemini" and model.response_mime_type == "application/json":
        given = {"json_schema": {"schema": model.response_schema}}
        without = {"response_mime_type": None, "response_schema": None}
    elif family == "ollama" and model.format:
        given = {"json_schema": {"schema": None if model.format == "json" else model.format}}
        without = {"format": None}
    else:
        return bound
    if not given or given.get("type") == "text" or formats.combines_with_tools(family, model):
        return bound
    told = formats.instruction(formats.schema_in(given))
    return formats.Instructed(bound=bound, kwargs=without, instruction=told)


def _uses_responses_api(model: Any, arguments: Mapping[str, Any]) -> bool:
    return bool(model._use_responses_api({**model.model_kwargs, **arguments}))


def refuse_for_responses_api(model: Any, why: str = "") -> None:
    keys = {key for key in _NOT_IN_RESPONSES_API if getattr(model, key) not in (None, [])}
    refuse(f"OpenAI's Responses API{why}", keys)


def _format_arguments(
    model: Any, bound: dict[str, Any], response_format: dict[str, Any], with_tools: bool
) -> dict[str, Any]:
    family, schema = family_of(model), formats.schema_in(response_format)
    if not family or (schema and not formats.can_express(family, schema)):
        return {}
    if with_tools and not formats.combines_with_tools(family, model):
        return {}
    tools: dict[str, Any] = {"tools": [{}]} if with_tools else {}
    if family == "openai" and not _uses_responses_api(model, tools | bound):
        # As a plain argument it would go to the SDK's parser, which refuses ordinary tools.
        body = bound.get("extra_body", model.extra_body) or {}
        return {"extra_body": {**body, "response_format": response_format}}
    return {"response_format": response_format}


class Dialect:
    def __init__(self, model: object) -> None:
        self._bound_models = list(_bound_models(model, {}))
        models = [each for each, _ in self._bound_models]
        self._model: Any = models[0]
        families = {family_of(each) for each in models}
        # Fallbacks to another provider get nothing that only one of them would understand.
        self.family = families.pop() if len(families) == 1 else None
        names = (getattr(self._model, name, None) for name in ("model_name", "model", "model_id"))
        self.model_name = next((n for n in names if isinstance(n, str)), type(self._model).__name__)

    def uses_responses_api(self) -> bool:
        return _uses_responses_api(*self._bound_models[0])

    def format_arguments(self, response_format: dict[str, Any], with_tools: bool) -> dict[str, Any]:
        """Call arguments that make the provider enforce a reply format, if it can."""
        first, *others = (
            _format_arguments(*each, response_format, with_tools) for each in self._bound_models
        )
        # Fallbacks are called with the same arguments.
        return first if self.family and all(each == first for each in others) else {}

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
        if not arguments or (self.family == "anthropic" and not schema):
            raise ConfigError(
                "response_format: this provider cannot take it. Give the request a schema instead."
            )
        if self.family == "gemini":
            self._model.response_mime_type, self._model.response_schema = "application/json", schema
        elif self.family == "ollama":
            self._model.format = schema or "json"
        elif "extra_body" in arguments:
            self._model.extra_body = arguments["extra_body"]
        else:
            self._model.model_kwargs = {**self._model.model_kwargs, **arguments}

    def cached(
        self, messages: list[BaseMessage], stable: int
    ) -> tuple[list[BaseMessage], dict[str, Any]]:
        """Ask for the first `stable` messages to be cached. Only Anthropic needs asking."""
        if self.family != "anthropic" or not stable:
            return messages, {}
        if stable == len(messages):
            return messages, {"cache_control": CACHE_MARKER}
        *blocks, last = blocks_of(messages[stable - 1])
        block = {"type": "text", "text": last} if isinstance(last, str) else last
        marked = with_content(
            messages[stable - 1], [*blocks, {**block, "cache_control": CACHE_MARKER}]
        )
        return [*messages[: stable - 1], marked, *messages[stable:]], {}


def family_of(model: object) -> str | None:
    names = (kind.__name__ for kind in type(model).__mro__)
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)
