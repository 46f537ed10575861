"""Python 3.11's ``typing.assert_never``, for 3.10."""

from __future__ import annotations

from typing import NoReturn


def assert_never(value: NoReturn) -> NoReturn:
    """Closes a ``match``. If a kind has no case, mypy reports it, and running into it raises."""
    raise TypeError(f"there is no case for {type(value).__name__}")
