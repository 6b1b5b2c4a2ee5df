"""Parsing config sections, whose keys and enumerated values ignore case, `_` and `-`."""

import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from coldagent.errors import ColdAgentError, ConfigError


def fold(name: object) -> str:
    """The spelling by which keys are compared: lower case, without `_` or `-`."""
    return str(name).replace("_", "").replace("-", "").lower()


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them if none is near."""
    spellings = {fold(each): each for each in valid}
    if nearest := difflib.get_close_matches(fold(name)[:100], spellings, n=1):
        return f"Did you mean '{spellings[nearest[0]]}'?"
    return f"Choose from: {', '.join(spellings.values())}." if spellings else ""


def one_of(*choices: str) -> BeforeValidator:
    """A validator that accepts any spelling of these values."""
    spellings = {fold(choice): choice for choice in choices}

    def respell(value: object) -> str:
        if fold(value) not in spellings:
            raise ValueError(f"unknown value. {suggest(value, choices)}")
        return spellings[fold(value)]

    return BeforeValidator(respell)


class _BadKeyError(ValueError):
    """A key is unknown, or is given twice."""

    def __init__(self, key: object, problem: str) -> None:
        super().__init__(problem)
        self.key = str(key)[:100]


class Keys(BaseModel):
    """A section of configuration accepts any spelling of its own keys.

    Names inside its values, such as HTTP headers, are left as they are.
    """

    model_config = ConfigDict(
        arbitrary_types_allowed=True, defer_build=True, extra="forbid", hide_input_in_errors=True
    )
    synonyms: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(
        cls, *parts: object, path: str = "", error: type[ColdAgentError] = ConfigError
    ) -> Self:
        """Validate the keys of all `parts` together. `path` says where they are, for errors."""
        pairs: list[tuple[object, object]] = []
        for part in parts:
            if not isinstance(part, Mapping):
                raise error(f"{path or 'The config'} must be a dict, not {type(part).__name__}.")
            pairs += part.items()
        try:
            return cls.model_validate(cls._respelt(pairs))
        except _BadKeyError as bad:
            raise error(_sentence([path, bad.key], str(bad))) from None
        except ValidationError as invalid:
            # An agent file puts the name of the file that holds the key before each line.
            raise error(describe(invalid, path, "\n" if error is ConfigError else " ")) from None

    @classmethod
    def hint(cls, unknown_key: object) -> str:
        return suggest(unknown_key, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: Any) -> Any:
        return cls._respelt(given.items()) if isinstance(given, Mapping) else given

    @classmethod
    def _respelt(cls, pairs: Iterable[tuple[object, object]]) -> dict[str, object]:
        spellings, values = _spellings(cls), {}
        for key, value in pairs:
            if (field := spellings.get(fold(key))) is None:
                raise _BadKeyError(key, f"unknown key. {cls.hint(key)}")
            if field in values:
                raise _BadKeyError(key, f"'{field}' is given twice. Keep one.")
            values[field] = value
        return values


@cache
def _spellings(section: type[Keys]) -> dict[str, str]:
    names = {**{field: field for field in section.model_fields}, **section.synonyms}
    return {fold(name): field for name, field in names.items()}


def describe(invalid: ValidationError, path: str = "", separator: str = " ") -> str:
    """What is wrong and where, without the values, which may be secrets or users' text."""
    sentences = []
    for problem in invalid.errors(include_input=False)[:5]:
        cause = problem.get("ctx", {}).get("error")
        place = [path, *problem["loc"], cause.key if isinstance(cause, _BadKeyError) else ""]
        wording = "Input should be a dict" if problem["type"] == "model_type" else problem["msg"]
        sentences.append(_sentence(place, str(cause or wording)))
    return separator.join(sentences)


def _sentence(place: Iterable[object], problem: str) -> str:
    where = ".".join(str(part) for part in place if part != "")
    if not problem.endswith((".", "?")):
        problem += "."
    return f"{where}: {problem}" if where else problem


def without_secrets(url: str) -> str:
    """The scheme, host and path. Cut by hand, as a password may hold `/`, `?` or `#` unescaped."""
    scheme, _, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    if "?" in login:  # the "@" may belong to a password in the query
        return f"{scheme}://..."
    return f"{scheme}://{place.partition('?')[0].partition('#')[0]}"
