"""Provider `local`: a Hugging Face model in this process."""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
import transformers
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage, SystemMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

from coldagent.errors import ConfigError, RequestError
from coldagent.messages.content import blocks_of, is_text, text_of, with_content
from coldagent.providers.profiles.local import DEFAULT_LOCAL_MODEL
from coldagent.runtime import without_community_warning

DEFAULT_MAX_TOKENS = 512
# Under the persona that its chat template falls back to, the demo model denies knowing any name.
_DEMO_PERSONA = SystemMessage("You are a helpful assistant.")


@lru_cache(maxsize=1)  # re-running a notebook cell should not load the weights again
def _load(model: str) -> Any:
    # No bar for reading weights from disk. Downloads keep theirs.
    hook = transformers.logging.set_tqdm_hook(lambda bar, a, k: bar(*a, **{**k, "disable": True}))
    try:
        # Half precision is several times slower on most CPUs.
        dtype = "auto" if torch.accelerator.is_available() else torch.float32
        pipeline = transformers.pipeline("text-generation", model, dtype=dtype)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"model_name: '{model}' could not be loaded from a folder or the Hugging Face hub: "
            f"{str(error).splitlines()[0]}"
        ) from error
    finally:
        transformers.logging.set_tqdm_hook(hook)
    if not pipeline.tokenizer.chat_template:
        raise ConfigError(f"model_name: '{model}' is not a chat model: it has no chat template.")
    return pipeline


class LocalChatModel(ChatHuggingFace):  # type: ignore[misc]
    """This model runs a Hugging Face pipeline, and adds async calls, usage and cancelling."""

    top_k: int | None = None

    def __init__(self, model: str, **keys: Any) -> None:
        pipeline = _load(model)
        llm = HuggingFacePipeline(pipeline=pipeline)
        with without_community_warning():  # the stock class imports it to check the type of `llm`
            super().__init__(llm=llm, tokenizer=pipeline.tokenizer, model_id=model, **keys)

    # LangChain's defaults, which run the sync forms on a thread.
    _agenerate = BaseChatModel._agenerate
    _astream = BaseChatModel._astream

    def bind_tools(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop))

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        if self.model_id == DEFAULT_LOCAL_MODEL and messages[0].type != "system":
            messages = [_DEMO_PERSONA, *messages]
        prompt = self._to_chat_prompt([self._as_plain_text(message) for message in messages])
        inputs = self.tokenizer(
            prompt, return_tensors="pt", add_special_tokens=False, verbose=False
        )
        read = inputs["input_ids"].shape[1]
        context = getattr(self.llm.pipeline.model.config, "max_position_embeddings", None)
        if context and read >= context:
            raise ContextOverflowError(
                f"The prompt has {read:,} tokens and this model reads {context:,}. "
                "Set chat_memory.max_tokens below that."
            )
        limit, stops = self.max_tokens or DEFAULT_MAX_TOKENS, stop or self.stop or []
        streamer = transformers.TextIteratorStreamer(
            self.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        done = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            output = thread.submit(self._run_model, inputs, limit, streamer, done)
            try:
                for text in _until(stops, streamer):
                    yield ChatGenerationChunk(message=AIMessageChunk(content=text))
            finally:
                done.set()
        written = output.result().shape[1] - read
        last = AIMessageChunk(
            content="",
            usage_metadata={
                "input_tokens": read,
                "output_tokens": written,
                "total_tokens": read + written,
            },
            response_metadata={
                "model_name": self.model_id,
                "finish_reason": "length" if written >= limit else "stop",
            },
        )
        yield ChatGenerationChunk(message=last)

    def _run_model(self, inputs: Any, limit: int, streamer: Any, done: threading.Event) -> Any:
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        sampling = {
            key: value for key, value in sampling.items() if value and self.temperature != 0
        }
        if self.seed is not None:
            torch.manual_seed(self.seed)
        model = self.llm.pipeline.model
        try:
            return model.generate(
                **inputs.to(model.device),
                **sampling,
                do_sample=bool(sampling),
                max_new_tokens=limit,
                max_length=None,
                streamer=streamer,
                stopping_criteria=[lambda *args, **kwargs: done.is_set()],
            )
        except BaseException:
            streamer.end()  # or the reader would wait forever
            raise

    def _as_plain_text(self, message: BaseMessage) -> BaseMessage:
        if not all(map(is_text, blocks_of(message))):
            raise RequestError("Provider local reads text only, not images or files.")
        # A zero-width space keeps a typed "<|im_end|>" from closing the user's turn.
        special = "|".join(map(re.escape, self.tokenizer.get_added_vocab())) or "(?!)"
        text = re.sub(special, lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text_of(message))
        return with_content(message, text)


def _until(stops: list[str], pieces: Iterator[str]) -> Iterator[str]:
    """The text before the first stop sequence, holding back what could be the start of one."""
    held, longest = "", max(map(len, stops), default=1)
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        safe = max(0, len(held) - longest + 1)
        yield held[:safe]
        held = held[safe:]
    yield held
