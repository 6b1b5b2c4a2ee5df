"""The model for commands that call none, and so should need no provider's key."""

from collections.abc import Sequence
from typing import Any, Self

from langchain_core.language_models import GenericFakeChatModel


class UnusedModel(GenericFakeChatModel):
    """This fake model accepts tools, so that an agent and its delegates can be built."""

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        return self
