"""Hydra's loader, over rlexp's config folders. It leaves Hydra's globals as they were, for a caller that uses Hydra."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from packaging.version import Version

from rlexp.config import code, registry
from rlexp.config.grammar import PRIMARY, explained, key_of, value_of
from rlexp.config.tree import Tree
from rlexp.core.errors import UserError
from rlexp.plan import sweep_options

OWN_CODE = "_own_code"
OWN_PRIMARY = "your_primary_config"
SEARCHPATH = "hydra.searchpath"
# rlexp checks the keys under these, so Hydra may add any.
OPEN = ("hydra.launcher.", "hydra.sweeper.", "hydra.job.env_set.")


class SavedFiles(FileConfigSource):
    """Config files as editors save them. Hydra finds `# @package` only if nothing at all stands before it."""

    @staticmethod
    def scheme() -> str:
        return "saved"

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = super().load_config(config_path)
        text = Path(self.path, self._normalize_file_name(config_path)).read_text(encoding="utf-8-sig")
        found = re.match(r"(?:\s*(?:---|#(?!\s*@).*\n))*\s*#\s*@package\s+(\S+)", text)
        return replace(loaded, header=loaded.header | {"package": found[1]}) if found else loaded


def primary_of(overrides: Sequence[str]) -> Path | None:
    return next((Path(word.partition("=")[2]) for word in reversed(overrides) if key_of(word) == PRIMARY), None)


def read_yaml(file: Path) -> Tree:
    with explained():
        tree: Any = OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(tree, dict):
        raise UserError(f"{file} holds a list. Write a config as `key: value` lines.")
    return tree


@dataclass(frozen=True)
class Configs:
    """The files that a command can choose from."""

    # Each folder, and who brings it.
    folders: dict[Path, str]
    known: dict[str, dict[str, list[registry.GroupOption]]]
    # The user's own primary config. A run's config.yaml does not count, as it is not composed.
    primary: Tree | None

    @classmethod
    def of(cls, overrides: Sequence[str], own_folders: Sequence[Path]) -> "Configs":
        primary = read_yaml(file) if (file := primary_of(overrides)) else {}
        more = [value_of(word) for word in overrides if key_of(word) == SEARCHPATH]
        _check_shape(primary, file)
        more = more[-1] if more else primary.get("hydra", {}).pop("searchpath", [])
        folders = registry.folders([*own_folders, *map(_folder_of, more if isinstance(more, list) else [more])])
        known = {group: registry.choices(group, folders) for group in registry.GROUPS}
        return cls(folders, known, primary if file and "format" not in primary else None)

    @property
    def name(self) -> str:
        return "config" if self.primary is None else OWN_PRIMARY

    def options(self, group: str) -> list[str]:
        return list(registry.choices(group, self.folders))

    def is_for_hydra(self, override: str) -> bool:
        """Whether it picks from a config group or sets one of Hydra's own keys. rlexp applies the rest."""
        group = key_of(override).partition("@")[0]
        is_own_group = "." not in group and any(any((folder / group).glob("*.yaml")) for folder in self.folders)
        return group in self.known or group.startswith(("hydra.", "hydra/")) or is_own_group

    @contextmanager
    def loader(self) -> Iterator[ConfigLoaderImpl]:
        setup_globals()
        Plugins.instance().register(SavedFiles)
        path = create_config_search_path(f"file://{registry.BUILT_IN}")
        for folder, source in self.folders.items():
            if folder != registry.BUILT_IN:
                path.prepend(source, f"{SavedFiles.scheme()}://{folder}", anchor=SearchPathQuery(provider="schema"))
        store = ConfigStore.instance()
        base = version.VersionBase.instance()
        earlier_repo = store.repo
        earlier_base = base.version_base
        store.repo = _copied(earlier_repo)
        base.setbase(Version("1.3"))
        try:
            self._store(store)
            with explained():
                yield ConfigLoaderImpl(path)
        finally:
            store.repo = earlier_repo
            base.version_base = earlier_base

    def _store(self, store: ConfigStore) -> None:
        for group, names in self.known.items():
            for name, (choice, *_) in names.items():
                if choice.file is None:
                    store.store(group=group, name=name, node={"type": name})
        for (group, name), node in sweep_options.CHOICES.items():
            store.store(group=group, name=name, node=node, provider="rlexp")
        if self.primary is not None:
            store.store(name=OWN_PRIMARY, node=_with_every_group(self.primary), provider="command-line")

    def arguments(self, overrides: Sequence[str], loader: ConfigLoaderImpl) -> list[str]:
        """Those for Hydra, as it wants them. It is told of `+` where it needs that."""
        arguments = {}
        own_groups = []
        for word in filter(self.is_for_hydra, overrides):
            key = key_of(word)
            bare = word.lstrip("+")
            if key in (PRIMARY, SEARCHPATH):
                continue
            if key in self.known:
                arguments[key] = self._pick(key, bare)
            elif key.startswith(("hydra.", "hydra/")) or word[0] == "~":
                sweep_options.check_choice(key, bare.partition("=")[2])
                arguments[key] = f"++{bare}" if bare.startswith(OPEN) else bare if "/" in key else word
            else:
                own_groups.append(bare)
        if own_groups:
            defaults = loader.compute_defaults_list(self.name, list(arguments.values()), RunMode.MULTIRUN)
            for word in own_groups:
                arguments[key_of(word)] = word if key_of(word) in defaults.overrides.known_choices else f"+{word}"
        return list(arguments.values())

    def _pick(self, group: str, word: str) -> str:
        if word[0] == "~" or (value := value_of(word)) is None:
            if group != "experiment":
                raise UserError(f"{word}: a run needs its {group}. Choose one from `rlexp list {group}`.")
            return f"~{group}"
        if isinstance(own := (self.primary or {}).get(group), dict) and "type" in own:
            raise UserError(f"{word} has no effect, as your config sets {group}.type. Pick it in its defaults list.")
        if group in registry.ENTRY_POINTS and code.is_code(value):
            ConfigStore.instance().store(group=group, name=OWN_CODE, node={"type": value})
            return f"{group}={OWN_CODE}"
        if isinstance(value, list):
            names = [registry.choose(group, str(name), self.known[group]).name for name in value]
            return f"{group}=[{','.join(map(repr, names))}]"
        return f"{group}={registry.choose(group, str(value), self.known[group]).name!r}"


def _check_shape(primary: Tree, file: Path | None) -> None:
    for key, node in list(primary.items()):
        if node is None and key in ("hydra", "defaults", *registry.GROUPS):
            del primary[key]
        elif key == "defaults" and not isinstance(node, list):
            raise UserError(f"{file}: `defaults` must be a list, with lines such as `- env: lean`.")
        elif key in ("hydra", *registry.GROUPS) and not isinstance(node, dict):
            raise UserError(
                f"{file}: `{key}` holds options. To pick from a group, put `- {key}: NAME` under `defaults`."
            )


def _copied(repo: Any) -> Any:
    return {name: _copied(inner) for name, inner in repo.items()} if isinstance(repo, dict) else repo


def _folder_of(place: object) -> Path:
    scheme, _, name = str(place).rpartition("://")
    try:
        return Path(str(resources.files(name))) if scheme == "pkg" else Path(name).expanduser()
    except ImportError as error:
        raise UserError(f"{SEARCHPATH} names {place}, which cannot be imported ({error}). Install it.") from None


def _with_every_group(primary: Tree) -> Tree:
    """A group that it leaves out has rlexp's default, and all keep rlexp's order."""
    usual = read_yaml(registry.BUILT_IN / "config.yaml")["defaults"]
    groups = {group: name for entry in usual if isinstance(entry, dict) for group, name in entry.items()}
    groups = {group: name for group, name in groups.items() if "type" not in (primary.get(group) or ())}
    others = []
    overrides = []
    given = [entry for entry in primary.get("defaults") or [] if entry != "config"]
    for entry in given:
        key = next(iter(entry), "") if isinstance(entry, dict) else ""
        if (group := key.removeprefix("override ").lstrip("/")) in registry.GROUPS:
            groups[group] = entry[key]
        elif key.startswith("override "):
            overrides.append(entry)
        elif entry != "_self_":
            others.append(entry)
    experiment = {"experiment": groups.pop("experiment", None)}
    listed = [*({group: name} for group, name in groups.items()), *others]
    listed = ["_self_", *listed] if given[:1] == ["_self_"] else [*listed, "_self_"]
    return primary | {"defaults": [*listed, experiment, *overrides]}
