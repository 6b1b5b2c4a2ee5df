"""`ChatOpenAI` that repairs what compatible servers send, which the stock class drops or garbles.

The SDK joins the URL, sends, retries, decodes events and names the errors. Its `post` is used with
a plain body, because `create` walks each message and builds a model for each delta.
"""

import json
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import httpx2
import langchain_openai
import openai
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_openai.chat_models import base
from openai.types import completion_usage

from coldagent.errors import EmptyReplyError
from coldagent.messages.content import KEPT_REASONING
from coldagent.private_names import OPENAI_MODEL, OPENAI_MODULE, uses_responses_api
from coldagent.providers.calls import new_call_id, parse_arguments
from coldagent.providers.openai.silence import SilenceTimer
from coldagent.providers.openai.stream import Deltas, reasoning_key, text_in

_PLAIN_ROLES = {HumanMessage: "user", AIMessage: "assistant"}
_REQUEST_OPTIONS = {"extra_headers": "headers", "extra_query": "params", "timeout": "timeout"}
# DeepSeek's own names for its models, which gateways to it keep.
_DEEPSEEK_MODEL = re.compile(r"deepseek-(chat|reasoner|flash|pro|v\d+-(flash|pro))")
_ASKS_FOR_REASONING = re.compile(
    r"reasoning_content.{0,80}(passed back|missing)|Missing .?reasoning_content"
)
_NO_USAGE = dict.fromkeys(completion_usage.CompletionUsage.model_fields)
_NO_DETAILS = {
    "prompt_tokens_details": dict.fromkeys(completion_usage.PromptTokensDetails.model_fields),
    "completion_tokens_details": dict.fromkeys(
        completion_usage.CompletionTokensDetails.model_fields
    ),
}
_CHUNK_TIMEOUT_VARIABLE = "LANGCHAIN_OPENAI_STREAM_CHUNK_TIMEOUT_S"
_END = object()
Messages = list[BaseMessage]


class _ChatCompletions(base.BaseChatOpenAI):
    """This base class makes the Chat Completions calls for both OpenAI and Azure."""

    _was_asked_for_reasoning: bool = False

    def _generate(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        if not self._is_ours(kwargs):
            return super()._generate(messages, stop=stop, run_manager=run_manager, **kwargs)
        payload = self._payload(messages, stop, kwargs, stream=False)
        with _langchain_errors():
            return self._result(self._post(messages, payload), payload)

    async def _agenerate(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        if not self._is_ours(kwargs):
            return await super()._agenerate(messages, stop=stop, run_manager=run_manager, **kwargs)
        payload = self._payload(messages, stop, kwargs, stream=False)
        with _langchain_errors():
            reply = await self._apost(messages, payload)
            return self._result(reply, payload)

    def _stream(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        if not self._is_ours(kwargs):
            yield from super()._stream(messages, stop=stop, run_manager=run_manager, **kwargs)
            return
        payload = self._payload(messages, stop, kwargs, stream=True)
        with _langchain_errors(), self._post(messages, payload) as events:
            deltas = self._deltas(payload)
            for event in events:
                if chunk := deltas.chunk(_as_data(event)):
                    yield chunk
            _check_was_stream(events, deltas)
        yield deltas.last_chunk()

    async def _astream(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        if not self._is_ours(kwargs):
            async for each in super()._astream(
                messages, stop=stop, run_manager=run_manager, **kwargs
            ):
                yield each
            return
        payload = self._payload(messages, stop, kwargs, stream=True)
        seconds = self._chunk_seconds()
        count = 0
        try:
            with _langchain_errors(), closing(SilenceTimer(seconds)) as timer:
                async with await timer.wait(self._apost(messages, payload)) as stream:
                    deltas = self._deltas(payload)
                    events = aiter(stream)
                    while (event := await timer.wait(anext(events, _END))) is not _END:
                        count += 1
                        if chunk := deltas.chunk(_as_data(event)):
                            yield chunk
                    _check_was_stream(stream, deltas)
        except TimeoutError as error:
            raise langchain_openai.StreamChunkTimeoutError(
                seconds or 0, model_name=self.model_name, chunks_received=count
            ) from error
        yield deltas.last_chunk()

    def _post(self, messages: Messages, payload: dict[str, Any]) -> Any:
        with self._mending_refusal(messages, payload):
            return _send(self.root_client, payload, openai.Stream[object])
        return _send(self.root_client, payload, openai.Stream[object])

    async def _apost(self, messages: Messages, payload: dict[str, Any]) -> Any:
        with self._mending_refusal(messages, payload):
            return await _send(self.root_async_client, payload, openai.AsyncStream[object])
        return await _send(self.root_async_client, payload, openai.AsyncStream[object])

    @contextmanager
    def _mending_refusal(self, messages: Messages, payload: dict[str, Any]) -> Iterator[None]:
        """Swallow a refusal that asks for earlier reasoning, and add that to `payload`."""
        try:
            yield
        except openai.BadRequestError as error:
            replies = (sent for sent in payload["messages"] if sent["role"] == "assistant")
            is_complete = all("reasoning_content" in reply for reply in replies)
            if is_complete or not _ASKS_FOR_REASONING.search(str(error)):
                raise
            self._was_asked_for_reasoning = True
            _add_kept_reasoning(messages, payload)

    def _chunk_seconds(self) -> float | None:
        """The stock default must not cut short a slow model that `timeout` allows for."""
        seconds = self.stream_chunk_timeout
        if "stream_chunk_timeout" in self.model_fields_set or os.getenv(_CHUNK_TIMEOUT_VARIABLE):
            return seconds or None
        allowed = getattr(self.request_timeout, "read", self.request_timeout)
        return max(seconds or 0, allowed if isinstance(allowed, int | float) else 0) or None

    def _is_ours(self, kwargs: dict[str, Any]) -> bool:
        """The stock class keeps the Responses API, the SDK's parser, an app's client and mocks."""
        sync, async_ = self.root_client, self.root_async_client
        return (
            all(hasattr(super(_ChatCompletions, self), name) for name in OPENAI_MODEL)
            and all(hasattr(base, name) for name in OPENAI_MODULE)
            and all(
                _is_from("langchain_openai", getattr(stock, name))
                for stock in (super(), base.BaseChatOpenAI)
                for name in ("_generate", "_agenerate", "_stream", "_astream")
            )
            and async_ is not None
            and self.async_client is async_.chat.completions
            and self.client is (sync and sync.chat.completions)
            and "response_format" not in {**self.model_kwargs, **kwargs}
            and not (self.include_response_headers or self._uses_gateway)
            and not uses_responses_api(self, kwargs)
        )

    def _payload(
        self, messages: Messages, stop: list[str] | None, kwargs: dict[str, Any], stream: bool
    ) -> dict[str, Any]:
        """The arguments of the SDK's `create`."""
        kwargs = {**kwargs, "stream": stream}
        if self._should_stream_usage(kwargs.pop("stream_usage", None), **kwargs) and stream:
            kwargs["stream_options"] = {"include_usage": True}
        return self._get_request_payload(messages, stop=stop, **kwargs)

    def _get_request_payload(self, input_: Any, **kwargs: Any) -> dict[str, Any]:
        is_messages = type(input_) is list and all(isinstance(m, BaseMessage) for m in input_)
        if not is_messages or uses_responses_api(self, kwargs):
            return super()._get_request_payload(input_, **kwargs)
        plain = [_plain(message) for message in input_]
        others = [message for message, known in zip(input_, plain, strict=True) if not known]
        payload = super()._get_request_payload(others, **kwargs)
        if "messages" not in payload:  # the Responses API after all
            return super()._get_request_payload(input_, **kwargs)
        converted = iter(payload["messages"])
        payload["messages"] = [known or next(converted) for known in plain]
        for message, sent in zip(input_, payload["messages"], strict=True):
            if "tool_calls" in sent:
                _add_reasoning(message.additional_kwargs, sent)
        if self._keeps_reasoning(payload):
            _add_kept_reasoning(input_, payload)
        return payload

    def _keeps_reasoning(self, payload: dict[str, Any]) -> bool:
        """With tools, DeepSeek refuses an earlier reply that lacks `reasoning_content`."""
        if not payload.get("tools"):
            return False
        if self._was_asked_for_reasoning:
            return True
        host = self.root_async_client and self.root_async_client.base_url.host
        return host == "api.deepseek.com" or bool(_DEEPSEEK_MODEL.match(self.model_name or ""))

    def _result(self, reply: Any, payload: dict[str, Any]) -> ChatResult:
        try:
            data = reply.json() if isinstance(reply, httpx2.Response) else _as_data(reply)
            if data.get("error"):
                raise self._error(data["error"])
            replies = [_repaired(choice) for choice in data["choices"] or [{}]]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise _no_completion(reply) from None
        # Not Azure's own, which raises a bare ValueError for a filtered reply.
        is_filtered = any(c["finish_reason"] == "content_filter" for c in data["choices"])
        read = base.BaseChatOpenAI if is_filtered else type(self)
        result = read._create_chat_result(self, _with_every_field(data))
        for generation, extras in zip(result.generations, replies, strict=True):
            if "reasoning_content" in extras and self._keeps_reasoning(payload):
                extras[KEPT_REASONING] = extras["reasoning_content"]
            generation.message.additional_kwargs.update(extras)
        return result

    def _error(self, error: Any) -> Exception:
        """The exception for an error that the server sent with status 200."""
        message = error.get("message") if isinstance(error, dict) else error
        request = httpx2.Request("POST", self.root_async_client.base_url)
        return openai.APIError(str(message or "The server sent an error."), request, body=error)

    def _deltas(self, payload: dict[str, Any]) -> Deltas:
        convert = partial(
            self._convert_chunk_to_generation_chunk,
            default_chunk_class=AIMessageChunk,
            base_generation_info=None,
        )
        return Deltas(convert, self._keeps_reasoning(payload))


class ChatOpenAI(_ChatCompletions, langchain_openai.ChatOpenAI):
    """This model calls OpenAI, or a server that is compatible with it."""


class AzureChatOpenAI(_ChatCompletions, langchain_openai.AzureChatOpenAI):
    """This model calls an OpenAI deployment on Azure."""


def _send(sdk: Any, payload: dict[str, Any], stream_class: Any) -> Any:
    """The reply or its stream of events. From an async client, it has to be awaited."""
    create = sdk.chat.completions.create
    # OpenInference wraps `request`, and finds the usage only in the models of `create`.
    if not (_is_from("openai", create) and _is_from("openai", sdk.request)):
        return create(**payload)
    body = dict(payload)
    options = {name: body.pop(key) for key, name in _REQUEST_OPTIONS.items() if key in body}
    options = {name: value for name, value in options.items() if value or name == "timeout"}
    body |= body.pop("extra_body", None) or {}
    return sdk.post(
        "/chat/completions",
        body=body,
        options={**options, "security": {"bearer_auth": True}},
        cast_to=object if payload["stream"] else httpx2.Response,
        stream=payload["stream"],
        stream_cls=stream_class,
    )


def _no_completion(reply: Any) -> EmptyReplyError:
    kind = f" ({reply.headers.get('content-type')})" if hasattr(reply, "headers") else ""
    return EmptyReplyError(
        f"The server's reply{kind} holds no chat completion. Check base_url, which often "
        "has to end in /v1."
    )


def _check_was_stream(stream: Any, deltas: Deltas) -> None:
    """The SDK reads a web page or an error body as a stream without events."""
    if deltas.is_first and isinstance(stream, openai.Stream | openai.AsyncStream):
        kind = stream.response.headers.get("content-type", "")
        if not kind.startswith("text/event-stream"):
            raise _no_completion(stream.response)


def _is_from(package: str, method: Any) -> bool:
    """False for a mock or a tracer. Those can copy a function's names, but not its globals."""
    function = method.__func__ if type(method) is MethodType else method
    if type(function) is not FunctionType:
        return False
    return str(function.__globals__.get("__name__")).startswith(f"{package}.")


def _as_data(reply: Any) -> Any:
    """`post` gives plain data, and `create` the SDK's models."""
    data = reply if isinstance(reply, dict) else reply.model_dump(warnings=False)
    if not isinstance(data, dict):
        raise EmptyReplyError(
            f"The OpenAI client returned a {type(reply).__name__}. A mock of `create` has to "
            "return a dict or the SDK's ChatCompletion, or ChatCompletionChunks for a stream."
        )
    return data


def _plain(message: BaseMessage) -> dict[str, Any] | None:
    """A message that is only text, as it is sent."""
    role, fields = _PLAIN_ROLES.get(type(message)), message.__dict__
    if not role or type(fields["content"]) is not str or fields["name"] is not None:
        return None
    if fields["additional_kwargs"] or fields.get("tool_calls") or fields.get("invalid_tool_calls"):
        return None
    return {"content": fields["content"], "role": role}


def _add_reasoning(extras: dict[str, Any], sent: dict[str, Any]) -> None:
    """Servers that gave these with a tool call refuse its result without them."""
    key = "reasoning" if isinstance(extras.get("reasoning"), str) else "reasoning_content"
    sent |= {name: extras[name] for name in (key, "reasoning_details") if name in extras}
    for call in sent["tool_calls"]:
        if extra := extras.get("extra_content", {}).get(call["id"]):
            call["extra_content"] = extra


def _add_kept_reasoning(messages: Messages, payload: dict[str, Any]) -> None:
    for message, sent in zip(messages, payload["messages"], strict=True):
        if sent["role"] == "assistant":
            sent.setdefault("reasoning_content", message.additional_kwargs.get(KEPT_REASONING, ""))


def _repaired(choice: dict[str, Any]) -> dict[str, Any]:
    """Make the choice readable by the stock class, and give what that class would drop."""
    message, ids = choice["message"], set[str]()
    message |= {"role": "assistant", "content": text_in(message.get("content"))}
    choice.setdefault("logprobs", None)
    extras = {"refusal": message.get("refusal")}
    if key := reasoning_key(message):
        extras |= {key: message[key], "reasoning_content": message[key]}
    if details := message.get("reasoning_details"):
        extras["reasoning_details"] = details
    for call in message.get("tool_calls") or ():
        if not call.get("id") or call["id"] in ids:
            call["id"] = new_call_id()
        ids.add(call["id"])
        function = call.get("function") or {}
        arguments = parse_arguments(given := function.get("arguments"))
        text = json.dumps(arguments)
        if arguments is None:  # the stock class fails on valid JSON that is no object
            text = str(given) if str(given).startswith("{") else f"Not an object: {given}"
        call["function"] = {"name": function.get("name") or "", "arguments": text}
        if extra := call.get("extra_content"):
            extras.setdefault("extra_content", {})[call["id"]] = extra
    if choice.setdefault("finish_reason", None) == "stop" and ids:
        choice["finish_reason"] = "tool_calls"
    return extras


def _with_every_field(data: dict[str, Any]) -> dict[str, Any]:
    """As the SDK's models give a reply: with None for what the server left out."""
    if isinstance(data.get("usage"), dict):
        usage = data["usage"] = _NO_USAGE | data["usage"]
        usage |= {key: none | usage[key] for key, none in _NO_DETAILS.items() if usage[key]}
    return {"system_fingerprint": None, **data}


@contextmanager
def _langchain_errors() -> Iterator[None]:
    try:
        yield
    except openai.BadRequestError as error:
        base._handle_openai_bad_request(error)
    except openai.APIError as error:
        base._handle_openai_api_error(error)
