"""The one exception that users are meant to see."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class ShearError(ValueError):
    """A problem that the user can fix. The message is one line and names the cause."""


def explain(error: Exception) -> str:
    """A library's error on one line."""
    if problems := getattr(error, "errors", None):  # pydantic's
        first = problems()[0]
        name, message = "".join(map(str, first["loc"][:1])), first["msg"].removeprefix("Value error, ")
        if not name:
            return message
        return f"{name} is missing" if first["type"] == "missing" else f"{name}={first['input']!r}: {message}"
    return " ".join(str(error).split())


def validated(settings: Callable[..., T], values: Mapping[str, Any]) -> T:
    try:
        return settings(**values)
    except ValueError as error:
        raise ShearError(explain(error)) from None
