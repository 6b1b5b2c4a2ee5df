"""`ChatOpenAI` that reads and writes Chat Completions itself.

The stock class drops or garbles what compatible servers send, and with the SDK it walks each
message and delta several times. The SDK still sends the request, retries and names the errors.
"""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx2
import langchain_openai
import openai
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_openai.chat_models import base
from openai.types import completion_usage
from pydantic_core import to_json

from coldagent.errors import EmptyReplyError
from coldagent.providers.calls import new_call_id, parse_arguments
from coldagent.providers.openai_stream import REASONING_KEYS, Deltas, read_json, text_in
from coldagent.providers.unobserved import Unobserved

_PLAIN_ROLES = {HumanMessage: "user", AIMessage: "assistant"}
_REQUEST_OPTIONS = "extra_headers", "extra_query", "timeout"
_NO_USAGE = dict.fromkeys(completion_usage.CompletionUsage.model_fields)
_NO_DETAILS = {
    "prompt_tokens_details": dict.fromkeys(completion_usage.PromptTokensDetails.model_fields),
    "completion_tokens_details": dict.fromkeys(
        completion_usage.CompletionTokensDetails.model_fields
    ),
}
Messages = list[BaseMessage]


class _OwnWire(Unobserved, base.BaseChatOpenAI):
    def _generate(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        if not self._is_ours(kwargs):
            return super()._generate(messages, stop, run_manager, **kwargs)
        with _langchain_errors():
            return self._result(self.root_client.post(**self._request(messages, stop, kwargs)))

    async def _agenerate(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        if not self._is_ours(kwargs):
            return await super()._agenerate(messages, stop, run_manager, **kwargs)
        with _langchain_errors():
            request = self._request(messages, stop, kwargs)
            return self._result(await self.root_async_client.post(**request))

    def _stream(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        if not self._is_ours(kwargs):
            yield from super()._stream(messages, stop, run_manager, **kwargs)
            return
        with _langchain_errors():
            response = self.root_client.post(**self._request(messages, stop, kwargs, stream=True))
            try:
                deltas = self._deltas(response)
                for received in response.iter_bytes():
                    yield from deltas.feed(received)
            finally:
                response.close()
            yield from deltas.finish()

    async def _astream(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        if not self._is_ours(kwargs):
            async for each in super()._astream(messages, stop, run_manager, **kwargs):
                yield each
            return
        with _langchain_errors():
            request = self._request(messages, stop, kwargs, stream=True)
            if "stream_chunk_timeout" in self.model_fields_set and self.stream_chunk_timeout:
                request["options"].setdefault("timeout", self.stream_chunk_timeout)
            response = await self.root_async_client.post(**request)
            try:
                deltas = self._deltas(response)
                async for received in response.aiter_bytes():
                    for chunk in deltas.feed(received):
                        yield chunk
            finally:
                await response.aclose()
            for chunk in deltas.finish():
                yield chunk

    def _is_ours(self, kwargs: dict[str, Any]) -> bool:
        """The stock class keeps the Responses API, the SDK's parser and an app's own client."""
        given = {**self.model_kwargs, **kwargs}
        sync, async_ = self.root_client, self.root_async_client
        return (
            async_ is not None
            and self.async_client is async_.chat.completions
            and self.client is (sync and sync.chat.completions)
            and "response_format" not in given
            and not (self.include_response_headers or self._uses_gateway)
            and not self._use_responses_api(given)
        )

    def _request(
        self,
        messages: Messages,
        stop: list[str] | None,
        kwargs: dict[str, Any],
        stream: bool = False,
    ) -> dict[str, Any]:
        kwargs = {**kwargs, "stream": stream}
        if self._should_stream_usage(kwargs.pop("stream_usage", None), **kwargs) and stream:
            kwargs["stream_options"] = {"include_usage": True}
        plain = [_plain(message) for message in messages]
        others = [message for message, known in zip(messages, plain, strict=True) if not known]
        body = self._get_request_payload(others, stop=stop, **kwargs)
        converted = iter(body["messages"])
        body["messages"] = [known or next(converted) for known in plain]
        for message, sent in zip(messages, body["messages"], strict=True):
            if "tool_calls" in sent:
                _add_reasoning(message.additional_kwargs, sent)
        body |= body.pop("extra_body", None) or {}
        given = {key: body.pop(key) for key in _REQUEST_OPTIONS if key in body}
        options = openai._base_client.make_request_options(**given, security={"bearer_auth": True})
        request = {"options": options, "cast_to": httpx2.Response, "stream": stream}
        if type(sdk := self.root_async_client) is not openai.AsyncOpenAI:
            return {**request, "path": "/chat/completions", "body": body}  # Azure's reads both
        return {**request, "path": f"{sdk.base_url}chat/completions", "content": to_json(body)}

    def _result(self, response: httpx2.Response) -> ChatResult:
        try:
            if (data := read_json(response.content)).get("error"):
                raise _error_in(response, data["error"])
            replies = [_repaired(choice) for choice in data["choices"] or [{}]]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise EmptyReplyError(
                f"The server's reply ({response.headers.get('content-type')}) holds no chat "
                "completion. Check base_url, which often has to end in /v1."
            ) from None
        # Not Azure's own, which raises a bare ValueError for a filtered reply.
        is_filtered = any(c["finish_reason"] == "content_filter" for c in data["choices"])
        read = base.BaseChatOpenAI if is_filtered else type(self)
        result = read._create_chat_result(self, _with_every_field(data))
        for generation, extras in zip(result.generations, replies, strict=True):
            generation.message.additional_kwargs.update(extras)
        return result

    def _deltas(self, response: httpx2.Response) -> Deltas:
        convert = partial(
            self._convert_chunk_to_generation_chunk,
            default_chunk_class=AIMessageChunk,
            base_generation_info=None,
        )
        return Deltas(convert, partial(_error_in, response))


class ChatOpenAI(_OwnWire, langchain_openai.ChatOpenAI):
    pass


class AzureChatOpenAI(_OwnWire, langchain_openai.AzureChatOpenAI):
    pass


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


def _repaired(choice: dict[str, Any]) -> dict[str, Any]:
    """Make the choice readable by the stock class, and give what that class would drop."""
    message, ids = choice["message"], set[str]()
    message |= {"role": "assistant", "content": text_in(message.get("content"))}
    choice.setdefault("logprobs", None)
    extras = {"refusal": message.get("refusal")}
    if key := next((k for k in REASONING_KEYS if message.get(k) and type(message[k]) is str), None):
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


def _error_in(response: httpx2.Response, error: Any) -> Exception:
    message = error.get("message") if isinstance(error, dict) else error
    return openai.APIError(
        str(message or "The server sent an error."), response.request, body=error
    )


@contextmanager
def _langchain_errors() -> Iterator[None]:
    try:
        try:
            yield
        except httpx2.TimeoutException as error:  # while a stream is read
            raise openai.APITimeoutError(error.request) from error
        except httpx2.RequestError as error:
            raise openai.APIConnectionError(request=error.request) from error
    except openai.BadRequestError as error:
        base._handle_openai_bad_request(error)
    except openai.APIError as error:
        base._handle_openai_api_error(error)
