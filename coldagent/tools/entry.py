"""One tool as the model sees it, and the checking of its arguments."""

import copy
from collections.abc import Mapping
from typing import Any, get_args

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel, PydanticUserError

from coldagent.errors import ConfigError
from coldagent.request import Caller


class Entry:
    def __init__(self, tool: BaseTool) -> None:
        self.tool = tool
        try:
            self.schema = copy.deepcopy(convert_to_openai_tool(tool))
        except (TypeError, ValueError, PydanticUserError) as error:
            raise ConfigError(f"tools: a parameter of {tool.name} has no JSON form.") from error
        fields: Mapping[str, Any] = {}
        if isinstance(tool.args_schema, type):
            fields = get_fields(tool.args_schema)
        self._wants_caller = {
            name
            for name, field in fields.items()
            if Caller in (field.annotation, *get_args(field.annotation))
        }
        parameters = self.schema["function"]["parameters"]
        for name in self._wants_caller:
            parameters["properties"].pop(name, None)
            if name in parameters.get("required", ()):
                parameters["required"].remove(name)
        # Injected parameters, which the model neither sees nor sets.
        self._hidden = {*fields, *tool._injected_args_keys} - parameters.get(
            "properties", {}
        ).keys()

    def arguments(self, asked: Mapping[str, Any], caller: Caller) -> dict[str, Any]:
        # A copy, so that a tool that changes its arguments does not change the history.
        given = copy.deepcopy({key: asked[key] for key in asked if key not in self._hidden})
        return {**given, **dict.fromkeys(self._wants_caller, caller)}

    def validated(self, asked: Mapping[str, Any], caller: Caller) -> dict[str, Any]:
        """The values that the tool would get, such as 7 for "7". Raises a ValidationError."""
        arguments, model = self.arguments(asked, caller), self.tool.tool_call_schema
        if isinstance(model, type) and issubclass(model, BaseModel):
            arguments = model.model_validate(arguments).model_dump()
        return {key: value for key, value in arguments.items() if key not in self._hidden}
