"""One tool as the model sees it, and the checking of its arguments."""

import copy
import inspect
import re
from collections.abc import Mapping
from typing import Any, get_args

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel, PydanticUserError

from coldagent.errors import ConfigError
from coldagent.request import Caller
from coldagent.tools.results import returning_json


class PreparedTool:
    """This class holds one tool, the schema that the model sees, and its hidden parameters."""

    def __init__(self, tool: BaseTool) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
            raise ConfigError(
                f"tools: '{tool.name}' is not a name that providers accept for a tool."
            )
        if tool.return_direct:
            raise ConfigError(
                f"tools: {tool.name} sets return_direct, but the model always writes the answer. "
                "Turn it off, and read the result in response.tool_execution_requests."
            )
        self.tool = returning_json(tool)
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
        shown = parameters.get("properties", {})
        self._hidden = {*fields, *tool._injected_args_keys} - shown.keys()
        self._check_parameters(tool, fields)

    def _check_parameters(self, tool: BaseTool, fields: Mapping[str, Any]) -> None:
        """Reject at setup a parameter that would fail, or be dropped, on every call."""
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
        parameters = inspect.signature(function).parameters
        shown = self.schema["function"]["parameters"].get("properties", {})
        for name, each in parameters.items():
            is_variadic = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            is_inferred = not isinstance(tool.args_schema, dict)
            if is_variadic and is_inferred and {name, f"v__{name}"} & {*shown, *fields}:
                raise ConfigError(
                    f"tools: {tool.name} takes {each.replace(annotation=each.empty)}, which a "
                    "model cannot fill in. Name each parameter, or take a dict or a list."
                )
        for name in sorted(self._hidden - self._wants_caller):
            declared, field = parameters.get(name), fields.get(name)
            if re.search("InjectedToolCallId|RunnableConfig|Callback", f"{declared} {field}"):
                continue
            if declared:
                is_required = declared.default is declared.empty
            else:
                is_required = field is not None and field.is_required()
            if is_required:
                raise ConfigError(
                    f"tools: nothing here injects '{name}' into {tool.name}. Give it a default, "
                    "fix it with functools.partial, or take a Caller."
                )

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
