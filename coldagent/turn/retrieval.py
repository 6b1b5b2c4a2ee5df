"""The app's retriever: a LangChain one, or a function of the question."""

from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig

from coldagent.config import dotted
from coldagent.errors import ConfigError
from coldagent.flow import Flow, call, either
from coldagent.request import Caller, caller_parameter

if TYPE_CHECKING:
    from langchain_core.documents import Document

# The attributes in which LangChain's retrievers and runnables keep the app's own function.
_FUNCTION_ATTRIBUTES = "_get_relevant_documents", "func", "afunc"


class Retriever:
    """A retriever gets the passages for a question from the app's retriever or function."""

    def __init__(self, given: object) -> None:
        self._given = given = dotted.instance(given, "retriever")
        self.name = getattr(given, "__name__", type(given).__name__)
        if not (hasattr(given, "ainvoke") or callable(given)):
            raise ConfigError(
                "retriever: expected a function, or a LangChain retriever such as "
                "vector_store.as_retriever()."
            )
        functions = (getattr(given, name, None) for name in _FUNCTION_ATTRIBUTES)
        self._caller_keyword = caller_parameter(next(filter(None, functions), given))

    def passages(
        self, query: str, caller: Caller, config: RunnableConfig
    ) -> Flow[list["Document"]]:
        if not query:
            return []
        given: Any = self._given
        keywords = {self._caller_keyword: caller} if self._caller_keyword else {}
        if hasattr(given, "ainvoke"):
            config = {
                **config,
                "configurable": {**config.get("configurable", {}), "caller": caller},
            }
            forms = partial(given.invoke, **keywords), partial(given.ainvoke, **keywords)
            is_sync_only = keywords and not caller_parameter(
                getattr(given, "_aget_relevant_documents", 0)
            )
            if is_sync_only and not hasattr(given, "afunc"):
                found = yield from call(forms[0], query, config)
            else:
                found = yield from either(*forms, query, config)
        else:
            found = yield from call(partial(given, **keywords), query)
        if not isinstance(found, list) or not all(hasattr(d, "page_content") for d in found):
            raise ConfigError("retriever: it must return a list of LangChain Documents.")
        return found
