"""`rlexp new`: a plugin package that installs, passes its test and learns."""

import keyword
import re
from pathlib import Path
from string import Template

from rlexp.config import registry
from rlexp.core.errors import UserError

# Where each template goes.
FILES = {
    "pyproject": "pyproject.toml",
    "readme": "README.md",
    "$turns/env": "$package/__init__.py",
    "$turns/conf": "$package/conf/env/$name.yaml",
    "test": "tests/test_$package.py",
}


def write_plugin(folder: Path, turns: str) -> Path:
    """Returns the file that holds the environment."""
    _check(folder)
    words = re.split("[-_]", folder.name)
    kind = "".join(map(str.capitalize, words))
    kind += "Env" * keyword.iskeyword(kind)
    names = {"name": folder.name, "package": "_".join(["rlexp", *words]), "kind": kind, "turns": turns}
    try:
        for template, place in FILES.items():
            file = folder / Template(place).substitute(names)
            file.parent.mkdir(parents=True, exist_ok=True)
            text = (Path(__file__).parent / f"{Template(template).substitute(names)}.txt").read_text(encoding="utf-8")
            file.write_text(Template(text).substitute(names), encoding="utf-8")
    except OSError as error:
        raise UserError(f"{error.filename} cannot be written: {error.strerror}. Choose another place.") from None
    return folder / Template(FILES["$turns/env"]).substitute(names)


def _check(folder: Path) -> None:
    name = folder.name
    # The command line would read the last five as values.
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or name in ("true", "false", "null", "nan", "inf"):
        raise UserError(f"{name!r} cannot name an environment. Use a to z, digits, - and _, as in word-sums.")
    if taken := registry.choices("env", registry.folders()).get(name):
        raise UserError(f"env={name} already comes from {taken[0].source}. Choose another name.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} exists, and is left as it is. Choose another name, or move it.")
