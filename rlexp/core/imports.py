"""Imports that a library makes whenever the package is installed, and that are put off until it is used."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Deferred(ModuleType):
    """importlib's LazyLoader does not serve, as the `import` statement itself makes it load."""

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` asks every module for it
            raise AttributeError(name)
        _withdraw(self)
        return getattr(import_module(self.__name__), name)


@contextmanager
def deferred(*packages: str) -> Iterator[None]:
    """Meanwhile, `import NAME` gives a stand-in, which imports the package when it is first read.

    It does not suit code that imports a submodule by name, which could then be run twice.
    """
    stand_ins = []
    for name in packages:
        if name not in sys.modules and (spec := find_spec(name)):
            stand_ins.append(stand_in := _Deferred(name))
            stand_in.__spec__ = spec
            sys.modules.setdefault(name, stand_in)  # another thread may have imported it since
    try:
        yield
    finally:
        for stand_in in stand_ins:
            _withdraw(stand_in)


def _withdraw(stand_in: _Deferred) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
