"""Writes docs/api.md from the docstrings: python -m scripts.api_reference"""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from textwrap import dedent

PAGE = Path(__file__).parent.parent / "docs/api.md"
OPENING = """# API reference

<!-- Made from the docstrings by `python -m scripts.api_reference`. Edit those, not this page. -->

Import everything from `coldagent`, unless a heading names another module.
[Configuration](config.md) lists the `keys`.

- A `RequestLike` is text, a message, a list of them, a prompt value, or a
  [request dict](memory.md#requests-and-responses).
- An `Id` or `UserId` is a `str`, an `int` or a `UUID`. `OMITTED` means that
  [no user](memory.md#whose-memory) was passed.
- `Answers` is a dict from a call's id to `True`, `False` or a reason to decline.
"""
SECTIONS = {
    "Agents and models": "Agent ChatModel Settings MCPClient request.TurnOptions Caller",
    "Memory for LangChain apps": "RunnableWithMemory middleware.MemoryMiddleware",
    "Serving": "server.create_app",
    "Stored data": "Memory Preferences History Turn TurnCall Conversation Fact SearchHit",
    "Responses": "ChatResponse Usage ToolExecution PendingCall Preview",
    "Streams": "ChatStream AsyncChatStream TextEvent ReasoningEvent ToolCallEvent ToolResultEvent",
    "Errors": "ColdAgentError ConfigError RequestError MessageTooLargeError EmptyReplyError "
    "StoreError ToolError GuardrailError",
    "Testing": "testing.ScriptedChatModel testing.tool_call testing.StoreContract",
}
BUILT = (
    "Agent",
    "ChatModel",
    "MCPClient",
    "MemoryMiddleware",
    "RunnableWithMemory",
    "ScriptedChatModel",
)
"""The classes whose constructor is shown."""
IMPORTED_BY_MODULE = ("testing.", "middleware.", "server.")
# Members that only coldagent itself, LangChain, pydantic or pytest uses.
INTERNAL = re.compile(
    r"\w+\.(_.*|config_specs|model_config|model_post_init|settings_customise_sources)"
    r"|Caller\.with_context|Usage\.of|Memory\.has_anonymous_data|ScriptedChatModel\.bind_tools"
    r"|History\.(load|save|turns_from|scope_id|own_turns)"
    r"|MemoryMiddleware\.(state_schema|a?(before_agent|wrap_model_call|wrap_tool_call|after_agent))"
    r"|RunnableWithMemory\.(OutputType|get_graph)"
    r"|StoreContract\.(?!history_only).*"
)


def docstring(thing: object, name: str) -> str:
    # Not inspect.getdoc, which would take a base class's text, or the one that dataclass makes.
    if not (text := ast.get_docstring(definition(thing))):
        raise ValueError(f"{name} is public, and has no docstring.")
    return text


def definition(thing):
    return ast.parse(dedent(inspect.getsource(thing))).body[0]


def signature(name: str, function: object) -> str:
    node = definition(function)
    node.args.args = [each for each in node.args.args if each.arg not in ("self", "cls")]
    arguments = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(node.args))
    returns = re.sub(r"^(?:flow\.)?Flow\[(.*)\]$", r"\1", ast.unparse(node.returns))
    end = ")" if node.name == "__init__" else f") -> {returns}"
    if len(name + arguments + end) > 90:  # one a line: split at the commas outside brackets
        arguments = (
            "".join(f"\n    {each}," for each in re.split(r", (?![^[]*\])", arguments)) + "\n"
        )
    return f"{name}({arguments}{end}"


def fields(cls: type) -> Iterator[tuple[str, str, str]]:
    for node, after in pairwise([*definition(cls).body, None]):
        text = after.value.value if isinstance(after, ast.Expr) else ""
        if isinstance(node, ast.AnnAssign):
            kind = re.sub(r"^ClassVar\[(.*)\]$|^'(.*)'$", r"\1\2", ast.unparse(node.annotation))
            yield node.target.id, kind, text


def describe_class(cls: type) -> Iterator[str]:
    # A base with a section of its own is named, and any other base of ours is folded in.
    parent = cls.__base__ if issubclass(cls, Exception) else None
    own = [c for c in cls.__mro__ if c.__module__.startswith("coldagent.")][: 1 if parent else None]
    if cls.__name__ in BUILT:
        yield f"```text\n{signature(cls.__name__, cls.__init__)}\n```"
    yield docstring(cls, cls.__name__) + (f" Derives from `{parent.__name__}`." if parent else "")

    def is_public(name: str) -> bool:
        return not INTERNAL.fullmatch(f"{cls.__name__}.{name}")

    rows = [field for each in own for field in fields(each) if is_public(field[0])]
    members = {n: m for each in own for n, m in vars(each).items() if is_public(n)}
    methods = {}
    for name, member in members.items():
        if isinstance(member, property):
            kind = ast.unparse(definition(member.fget).returns)
            rows.append((name, kind, docstring(member.fget, f"{cls.__name__}.{name}")))
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            methods[name] = function
    if rows:
        cells = ((f"`{n}`", f"`{k}`".replace("|", r"\|"), " ".join(t.split())) for n, k, t in rows)
        yield "| Attribute | Type | Meaning |\n| --- | --- | --- |\n" + "\n".join(
            f"| {' | '.join(row)} |" for row in cells
        )
    for name, function in methods.items():
        text = docstring(function, f"{cls.__name__}.{name}")
        if name.startswith("a") and name[1:] in methods:
            continue
        if (first := next(n for n, f in methods.items() if f is function)) != name:
            yield f"`{name}` is another spelling of `{first}`."
            continue
        twin = f" Async: `a{name}`." if f"a{name}" in methods else ""
        yield f"#### `{cls.__name__}.{name}`\n\n```text\n{signature(name, function)}\n```"
        yield text + twin


def render() -> str:
    parts = [OPENING.rstrip()]
    for title, paths in SECTIONS.items():
        parts.append(f"## {title}")
        for path in paths.split():
            thing = resolve_name(f"coldagent.{path}")
            name = thing.__name__
            heading = f"coldagent.{path}" if path.startswith(IMPORTED_BY_MODULE) else name
            parts.append(f"### `{heading}`")
            if inspect.isclass(thing):
                parts += describe_class(thing)
            else:
                parts += [f"```text\n{signature(name, thing)}\n```", docstring(thing, name)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
