"""The instruction that stands in for a reply format that a provider cannot enforce."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, convert_to_messages
from langchain_core.runnables import RunnableBinding, RunnableConfig

from coldagent.messages.content import with_preface


def instruction(schema: Mapping[str, Any] | None) -> str:
    matching = f", matching this JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
    return f"Reply with JSON alone{matching if schema else '.'}\n\n"


def schema_in(response_format: Mapping[str, Any]) -> Any:
    return response_format.get("json_schema", {}).get("schema")


class Instructed(RunnableBinding[Any, Any]):
    """This binding adds the reply format to the model's system message."""

    instruction: str = ""

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().invoke(self._told(input), config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await super().ainvoke(self._told(input), config, **kwargs)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        return super().stream(self._told(input), config, **kwargs)

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        return super().astream(self._told(input), config, **kwargs)

    def _told(self, given: Any) -> list[BaseMessage]:
        messages = convert_to_messages([HumanMessage(given)] if isinstance(given, str) else given)
        if messages and isinstance(messages[0], SystemMessage):
            return [with_preface(messages[0], self.instruction), *messages[1:]]
        return [SystemMessage(self.instruction.strip()), *messages]
