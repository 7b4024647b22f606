"""Changing what belongs to another library, or to Python, for a while."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Afterwards the owner is exactly as it was, also where it only inherited the attribute."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


def wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a method by `wrapper`, which gets the instance, the method that it replaces, and the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, original.__get__(self), *args, **kwargs)

    return replaced(owner, name, method)


@contextmanager
def without_collections() -> Iterator[None]:
    """Making many objects that all survive sets the collector off again and again, for nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
