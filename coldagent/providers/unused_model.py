"""The model for commands that call none, and so should need no provider's key."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

from langchain_core.language_models import BaseChatModel


class UnusedModel(BaseChatModel):
    """This model accepts tools, so that an agent can be built, and raises if it is called."""

    @property
    def _llm_type(self) -> str:
        return "unused"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        return self

    def _generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("This agent was built without a model, so it cannot call one.")
