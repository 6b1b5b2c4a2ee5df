"""One profile for each built-in provider, found by the provider's name or by a model's class."""

from coldagent.config.keys import fold
from coldagent.providers.profiles.anthropic import Anthropic
from coldagent.providers.profiles.base import ProviderProfile
from coldagent.providers.profiles.gemini import Gemini
from coldagent.providers.profiles.local import Local
from coldagent.providers.profiles.mistral import Mistral
from coldagent.providers.profiles.ollama import Ollama
from coldagent.providers.profiles.openai import AzureOpenAI, OpenAI

__all__ = ["GENERIC", "PROFILES", "ProviderProfile", "profile_named", "profile_of"]

PROFILES = OpenAI(), AzureOpenAI(), Anthropic(), Gemini(), Mistral(), Ollama(), Local()
GENERIC = ProviderProfile()
_BY_NAME = {fold(name): each for each in PROFILES for name in (each.name, *each.synonyms)}
_BY_CLASS = {each.base_class: each for each in PROFILES if each.base_class}


def profile_named(name: str) -> ProviderProfile | None:
    return _BY_NAME.get(fold(name))


def profile_of(model: object) -> ProviderProfile:
    names = (kind.__name__ for kind in type(model).__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), GENERIC)
