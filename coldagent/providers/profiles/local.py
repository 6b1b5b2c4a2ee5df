"""The profile of a Hugging Face model in this process."""

from coldagent.providers.profiles.base import ProviderProfile, same

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Local(ProviderProfile):
    """This profile is for `LocalChatModel`."""

    name = extra = "local"
    module, class_name = "coldagent.providers.local", "LocalChatModel"
    default_model = DEFAULT_LOCAL_MODEL
    arguments = same("temperature", "max_tokens", "top_p", "top_k", "seed") | {
        "stop": "stop_sequences"
    }
