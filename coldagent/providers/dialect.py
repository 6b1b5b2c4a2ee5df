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

CACHE_MARKER = {"type": "ephemeral"}
WRAPPED = "bound", "runnable", "default"
_FUNCTION_KEYS = {"function", "function_declarations", "input_schema", "parameters"}
_FAMILIES = {
    "BaseChatOpenAI": "openai",
    "ChatAnthropic": "anthropic",
    "ChatGoogleGenerativeAI": "gemini",
    "ChatMistralAI": "mistral",
    "ChatOllama": "ollama",
}


def chat_models_in(model: object) -> Iterator[BaseChatModel]:
    """The chat models behind `bind`, `with_retry`, `with_fallbacks` and the like."""
    if isinstance(model, BaseChatModel):
        yield model
    elif isinstance(model, Runnable):
        for attribute in WRAPPED:
            yield from chat_models_in(vars(model).get(attribute))
        for fallback in vars(model).get("fallbacks", ()):
            yield from chat_models_in(fallback)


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
        return runnable.bind_tools(schemas, **arguments)  # type: ignore[no-any-return]
    return runnable.model_copy(update=update)


class Dialect:
    def __init__(self, model: object) -> None:
        models = list(chat_models_in(model))
        self._model: Any = models[0]
        families = {family_of(each) for each in models}
        # Fallbacks to another provider get nothing that only one of them would understand.
        self.family = families.pop() if len(families) == 1 else None
        names = (getattr(self._model, name, None) for name in ("model_name", "model", "model_id"))
        self.model_name = next((n for n in names if isinstance(n, str)), type(self._model).__name__)

    def uses_responses_api(self, with_tools: bool = False) -> bool:
        payload = {**self._model.model_kwargs, **({"tools": [{}]} if with_tools else {})}
        return bool(self._model._use_responses_api(payload))

    def format_arguments(self, response_format: dict[str, Any], with_tools: bool) -> dict[str, Any]:
        """Call arguments that make the provider enforce a reply format, if it can."""
        if self.family == "openai" and not self.uses_responses_api(with_tools):
            # As a plain argument it would go to the SDK's parser, which refuses ordinary tools.
            body = self._model.extra_body or {}
            return {"extra_body": {**body, "response_format": response_format}}
        return {"response_format": response_format} if self.family else {}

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
        schema = given.get("json_schema", {}).get("schema")
        if not self.family or (self.family == "anthropic" and not schema):
            raise ConfigError(
                "response_format: this provider cannot take it. Give the request a schema instead."
            )
        if self.family == "gemini":
            self._model.response_mime_type, self._model.response_schema = "application/json", schema
        elif self.family == "ollama":
            self._model.format = schema or "json"
        elif "extra_body" in (arguments := self.format_arguments(given, with_tools=False)):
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


def family_of(model: BaseChatModel) -> str | None:
    names = (kind.__name__ for kind in type(model).__mro__)
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)
