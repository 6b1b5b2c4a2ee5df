"""Memory for LangChain's `create_agent`."""

from coldagent.runtime import missing

try:
    from coldagent.middleware.hooks import MemoryMiddleware
except ModuleNotFoundError as error:
    raise ImportError(missing("langchain", "langchain")) from error

__all__ = ["MemoryMiddleware"]
