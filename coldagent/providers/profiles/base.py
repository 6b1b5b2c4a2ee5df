"""What a profile can say about a provider, with the answers for one that we do not know."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from coldagent.errors import ConfigError
from coldagent.messages.content import blocks_of, with_content

Fields = Mapping[str, Any]
Arguments = dict[str, Any]
PICTURES = "image/(png|jpeg|gif|webp)"
AUDIO_MODELS = "audio|voxtral|omni"


def same(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


STANDARD = same("api_key", "base_url", "temperature", "max_tokens", "timeout", "max_retries")
STANDARD |= same("top_p", "stop", "reasoning_effort")
PENALTIES = same("presence_penalty", "frequency_penalty")


def refuse(provider: str, keys: set[str]) -> None:
    if keys:
        raise ConfigError(f"{min(keys)}: {provider} cannot take this key. Leave it out.")


def marked(messages: list[BaseMessage], places: list[int], mark: Fields) -> list[BaseMessage]:
    """The messages, with `mark` in the last block of each of those at `places`."""
    sent = list(messages)
    for at in places:
        *blocks, last = blocks_of(messages[at])
        block = {"type": "text", "text": last} if isinstance(last, str) else last
        sent[at] = with_content(messages[at], [*blocks, {**block, **mark}])
    return sent


class ProviderProfile:
    """A profile says what one provider takes and needs."""

    name = ""
    synonyms: tuple[str, ...] = ()
    """Other names for it, among them LangChain's `model_provider`."""
    module = ""
    class_name = ""
    extra = ""
    """The extra of this package that installs `module`."""
    base_class = ""
    """The LangChain class by whose name a model object is known to be this provider's."""
    default_model: str | None = None
    arguments: Mapping[str, str] = {}
    """From our key to the class's argument. A dot leads into a dict argument."""

    key_variables: tuple[str, ...] = ()
    """The variables that may hold its key. A provider that lists any needs a key."""
    token_options: Mapping[str, str] = {}
    """Those of `key_variables` that go to another argument than `api_key`."""
    server_variables: tuple[str, ...] = ()
    """The variables that name its server, if not NAME_API_BASE and NAME_BASE_URL."""
    required_keys: Mapping[str, str] = {}
    """Other keys that it needs, each with the variable that may hold it."""

    takes_formats = False
    """Whether it can enforce a reply format."""
    good_endings: frozenset[str] | None = None
    """All the finish reasons of a usable reply, in lower case, if the provider has a fixed list."""
    filter_endings: frozenset[str] = frozenset()
    """The finish reasons of its filters that LangChain does not report as refusals."""

    media_types = PICTURES
    """A pattern for the MIME types that it takes."""
    takes_media_in_results = False
    takes_picture_urls = True
    audio_models: str | None = None
    """A pattern for the names of its models that take `input_audio` blocks."""
    needs_file_names = False
    keeps_text_beside_calls = True
    """Whether its client sends the text of a message that also calls tools."""

    def is_own_server(self, url: str) -> bool:
        """Whether this `base_url` may be sent the key from the environment."""
        return False

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        """Put the keys in `given` in the form that the class needs, and return more arguments."""
        return {}

    def client_arguments(self, given: Fields, connect: float | None) -> Arguments:
        """Arguments that give the class our transport as it is built."""
        return {}

    def rewired(self, model: Any, connect: float | None) -> Any:
        """The model if it needs nothing, or else a shallow copy that uses our transport."""
        return model

    def finish(self, model: Any, given: Fields) -> None:
        """Correct what a model that was just built could not be told through its arguments."""

    def can_express(self, schema: Fields) -> bool:
        return True

    def combines_format_with_tools(self, model: Any) -> bool:
        """Most refuse a format beside tools, or their grammar leaves no way to call one."""
        return False

    def format_arguments(
        self, model: Any, bound: Fields, response_format: Arguments, with_tools: bool
    ) -> Arguments:
        """The call arguments for a format that it can enforce, beside those already `bound`."""
        return {"response_format": response_format}

    def set_default_format(self, model: Any, schema: Fields | None, arguments: Arguments) -> bool:
        """Make these `format_arguments` the model's own. False if it cannot take them."""
        model.model_kwargs = {**model.model_kwargs, **arguments}
        return True

    def default_format(self, model: Any) -> tuple[Fields | None, Arguments]:
        """The model's own format in OpenAI's form, and the call arguments that turn it off."""
        return None, {}

    def arguments_for_tools(self, model: Any, bound: Fields) -> Arguments | None:
        """Call arguments that settle the model's own format, if tools change the API it calls."""
        return None

    def needs_cache_marks(self, model: Any) -> bool:
        return False

    def with_cache_marks(
        self, messages: list[BaseMessage], stable: int
    ) -> tuple[list[BaseMessage], Arguments]:
        """Messages and call arguments that ask for the first `stable` messages to be cached."""
        return messages, {}

    def must_finish(self, message: AIMessage, is_streamed: bool) -> bool:
        """Whether this reply broke off if it has no finish reason."""
        return is_streamed and bool(self.base_class)
