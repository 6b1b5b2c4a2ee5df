"""Each provider's LangChain class, and that class's name for each key it can take."""

from dataclasses import dataclass

from coldagent.errors import ConfigError

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Provider:
    module: str
    class_name: str
    extra: str
    key_variables: tuple[str, ...]
    arguments: dict[str, str]
    """From our key to the class's argument. A dot leads into a dict argument."""
    counts_first_attempt: bool = False
    """Whether its `max_retries` is really the number of attempts."""


def _same(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


STANDARD = _same("api_key", "base_url", "temperature", "max_tokens", "timeout", "max_retries")
STANDARD |= _same("top_p", "stop", "reasoning_effort")
_PENALTIES = _same("presence_penalty", "frequency_penalty")
_OPENAI = {**STANDARD, **_PENALTIES, "seed": "seed"}

PROVIDERS = {
    "openai": Provider(
        "coldagent.providers.openai", "ChatOpenAI", "", ("OPENAI_API_KEY",), _OPENAI
    ),
    "azure_openai": Provider(
        "coldagent.providers.openai",
        "AzureChatOpenAI",
        "",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        {**_OPENAI, "base_url": "azure_endpoint", "version": "api_version"},
    ),
    "anthropic": Provider(
        "langchain_anthropic",
        "ChatAnthropic",
        "anthropic",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        {**STANDARD, "top_k": "top_k"},
    ),
    "gemini": Provider(
        "langchain_google_genai",
        "ChatGoogleGenerativeAI",
        "gemini",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        {**_OPENAI, "top_k": "top_k"},
        counts_first_attempt=True,
    ),
    "mistral": Provider(
        "langchain_mistralai",
        "ChatMistralAI",
        "mistral",
        ("MISTRAL_API_KEY",),
        {**STANDARD, "seed": "random_seed", **{key: f"model_kwargs.{key}" for key in _PENALTIES}},
        counts_first_attempt=True,
    ),
    "ollama": Provider(
        "langchain_ollama",
        "ChatOllama",
        "ollama",
        (),
        {
            **_same("base_url", "temperature", "top_p", "top_k", "stop", "seed"),
            "api_key": "client_kwargs.headers.Authorization",
            "max_tokens": "num_predict",
            "timeout": "client_kwargs.timeout",
            "reasoning_effort": "reasoning",
        },
    ),
    "local": Provider(
        "coldagent.providers.local",
        "LocalChatModel",
        "local",
        (),
        {**_same("temperature", "max_tokens", "top_p", "top_k", "seed"), "stop": "stop_sequences"},
    ),
}
SYNONYMS = {"azure": "azure_openai", "google_genai": "gemini", "mistralai": "mistral"}


def refuse(provider: str, keys: set[str]) -> None:
    if keys:
        raise ConfigError(f"{min(keys)}: {provider} cannot take this key. Leave it out.")
