"""Every private name of another library that coldagent uses, and what happens without it.

The names in the tables are checked before use. These others are not in a table:

- LangChain's hooks for subclasses, which it documents: `_generate`, `_stream`, `_run`,
  `_get_relevant_documents`, their async forms, and `_llm_type`.
- The provider profiles look at `_client`, `_async_client`, `_client_cleanup` and
  `_transport._pool._ssl_context` to tell a stock HTTP client from the app's. Without them the model
  keeps the client that it has.
- `providers/build.py` reads `_BUILTIN_PROVIDERS`. Without it, LangChain's other providers are
  refused by name, with a `ConfigError`.
- `providers/local.py` calls `ChatHuggingFace._to_chat_prompt`. Without it, that model's calls fail.
- `config/settings.py` overrides `EnvSettingsSource._load_env_vars`. Without it, the settings in
  `.env` are not read.
- `turn/with_history.py` and `runnable.py` override and call `RunnableBindingBase._merge_configs`.
- `runnable.py` calls `RunnableWithMessageHistory`'s `_get_input_messages` and
  `_get_output_messages`. `turn/wrapped_runnable.py` calls `Runnable`'s helpers for subclasses:
  `_call_with_config`, `_transform_stream_with_config` and their async forms. Without them,
  `RunnableWithMemory`'s calls fail.
- `tools/mcp/server.py` imports from `mcp.shared._httpx_utils`. Without it, that import fails.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from coldagent.errors import ConfigError

# Without one of these, our `ChatOpenAI` leaves every call to the stock class.
OPENAI_MODEL = (
    "_convert_chunk_to_generation_chunk",
    "_create_chat_result",
    "_get_request_payload",
    "_should_stream_usage",
    "_use_responses_api",
    "_uses_gateway",
)
OPENAI_MODULE = "_handle_openai_api_error", "_handle_openai_bad_request"

# Without one of these, the feature is refused when the agent is built.
NEEDED_FOR = {
    # Marks the callbacks that would show text before a guardrail has passed it.
    "output_guardrails": ("langchain_core.tracers", "LogStreamCallbackHandler.tap_output_aiter"),
    # Names the arguments that the model must not set.
    "tools": ("langchain_core.tools", "BaseTool._injected_args_keys"),
    "PostgreSQL": ("psycopg.errors", "_WaitTimeout"),
}


def needed_for(feature: str) -> Any:
    """What the feature's private name refers to. A `ConfigError` if the library has dropped it."""
    module, path = NEEDED_FOR[feature]
    found: Any = importlib.import_module(module)
    for name in path.split("."):
        if (found := getattr(found, name, None)) is None:
            package = module.partition(".")[0].replace("_", "-")
            raise ConfigError(
                f"{feature}: the installed {package} has no {path}, which coldagent needs for "
                f"this. Upgrade coldagent, or install an earlier {package}."
            )
    return found


def uses_responses_api(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether an OpenAI model would send this call there. Without the method, its setting tells."""
    if decide := getattr(model, "_use_responses_api", None):
        return bool(decide({**model.model_kwargs, **arguments}))
    return bool(model.use_responses_api)
