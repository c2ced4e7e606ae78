"""What comes with rlexp and is not imported: the manual, and the plugins that `rlexp install` sets up."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds them inside the package; a checkout holds them beside it.
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


@dataclass(frozen=True)
class Plugin:
    folder: Path
    project: dict[str, Any]
    # By name: the Python environments that its SDKs need, from `tool.rlexp.environments`.
    environments: dict[str, dict[str, Any]]

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix("rlexp-")

    def brings(self, group: str) -> set[str]:
        """The options of a config group."""
        files = {file.stem for file in self.folder.glob(f"*/conf/{group}/*.yaml")}
        return files | set(self.project.get("entry-points", {}).get(f"rlexp.{group}s", ()))


@cache
def plugins() -> list[Plugin]:
    found = []
    for file in sorted(ROOT.glob("plugins/*/pyproject.toml")):
        content = tomllib.loads(file.read_text(encoding="utf-8"))
        environments = content.get("tool", {}).get("rlexp", {}).get("environments", {})
        found.append(Plugin(file.parent, content["project"], environments))
    return found


def how_to_get(group: str, name: str) -> str:
    """Empty if no plugin here has it."""
    return next((f"Run: rlexp install {plugin.name}" for plugin in plugins() if name in plugin.brings(group)), "")
