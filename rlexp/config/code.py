"""A user's own code, named as `FILE.py:name` or `module:name`. Nothing has to be packaged."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from rlexp.config import live
from rlexp.core.decorators import MARK
from rlexp.core.errors import UserError, describe, suggest
from rlexp.core.seeds import digest


def is_code(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r".+\.py(:.*)?|[\w.]+:[\w.]+", name))


def anchored(spec: str) -> str:
    """Code that was found through the working directory, named so that it is found from any other."""
    where, colon, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
    if where.endswith(".py"):
        return os.path.abspath(os.path.expanduser(where)) + colon + name
    stem = where.replace(".", "/")
    files = [file for file in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(file)]
    return f"{os.path.abspath(files[0])}:{name}" if files else spec


def load(spec: str) -> Any:
    if live.is_live(spec):
        return live.load(spec)
    where, _, name = anchored(spec).rpartition(":") if ":" in spec else (anchored(spec), "", "")
    found: Any = _import(where)
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            missing = f"has no {name!r}" if name else "needs a name after it, as in FILE.py:NAME"
            raise UserError(f"{where} {missing}. {suggest(part, own)}")
        found = getattr(found, part)
    return found


def named(spec: str, group: str) -> str:
    """A file alone stands for the one function in it that has the group's decorator."""
    if ":" in spec:
        return spec
    names = [name for name, value in vars(_import(anchored(spec))).items() if getattr(value, MARK, None) == group]
    return f"{spec}:{names[0]}" if len(names) == 1 else spec


def _import(where: str) -> ModuleType:
    if where.endswith(".py") and not os.path.isfile(where):
        raise UserError(f"There is no file {where}. Check the path.")
    try:
        return _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} failed to import: {describe(error)}. Mend it, or check the name.") from error


def _import_file(file: Path) -> ModuleType:
    """Under the name that Python would give it, so that its own imports and `pickle` work."""
    parts = [] if file.stem == "__init__" else [file.stem]
    root = file.parent
    while (root / "__init__.py").is_file():
        parts = [root.name, *parts]
        root = root.parent
    # At the end of the path, a user's `datasets/` or `random.py` cannot shadow a library.
    sys.path += [folder for folder in dict.fromkeys([str(root), os.getcwd()]) if folder not in sys.path]
    importlib.invalidate_caches()
    if all(part.isidentifier() for part in parts) and _lives_in(parts[0], root):
        return importlib.import_module(".".join(parts))
    name = f"_rlexp_{digest(str(file))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _lives_in(name: str, folder: Path) -> bool:
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    return bool(spec and spec.origin and Path(spec.origin) in (folder / f"{name}.py", folder / name / "__init__.py"))


class Function:
    """A user's function, which gets by name those of the values on offer that it asks for."""

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.name = spec.rpartition(":")[2]
        self.call: Callable[..., Any] = load(spec)
        try:
            parameters = inspect.signature(self.call).parameters.values()
        except (TypeError, ValueError):
            raise UserError(f"{spec} is {type(self.call).__name__}. Name a function.") from None
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.parameters = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_async = inspect.iscoroutinefunction(self.call) or inspect.iscoroutinefunction(type(self.call).__call__)

    def check(self, offered: Collection[str]) -> None:
        if missing := [name for name in self.required if name not in offered and name.lower() not in offered]:
            raise UserError(
                f"{self.spec} has a parameter {missing[0]!r}, and there is no such value to give it. "
                f"Name its parameters after these: {', '.join(offered)}."
            )

    def check_kwargs(self, group: str, kwargs: Collection[str]) -> None:
        if not self.takes_any and (unused := set(kwargs) - set(self.parameters)):
            raise UserError(f"{group}.kwargs.{min(unused)}: {self.spec} has no such parameter. Remove it.")

    def arguments(self, offered: dict[str, Any]) -> dict[str, Any]:
        own = {name: offered[key] for name in self.parameters for key in (name.lower(), name) if key in offered}
        return offered | own if self.takes_any else own

    def __call__(self, **offered: Any) -> Any:
        return self.call(**self.arguments(offered))
