from argparse import Namespace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rlexp.config import registry, shipped
from rlexp.core.errors import UserError, suggest
from rlexp.plan import catalogue
from rlexp.plan.options import RunOptions


def run(arguments: Namespace) -> None:
    if len(arguments.words) != 1:
        raise UserError("Name one item, as in `rlexp show lean` or `rlexp show trainer=dapo`.")
    only, _, name = arguments.words[0].rpartition("=")
    if name == "run" and not only:
        return _print_options(RunOptions, {}, "")
    searched = registry.folders(arguments.config_dir)
    groups = [catalogue.group_named(only)] if only else registry.GROUPS
    known = {group: registry.choices(group, searched) for group in groups}
    if not (found := [group for group in groups if name in known[group]]):
        if install := next(filter(None, (shipped.how_to_get(group, name) for group in groups)), ""):
            raise UserError(f"{name} is a plugin that is not installed. {install}")
        if name in registry.GROUPS:
            raise UserError(f"{name} is a kind. `rlexp list {name}` names its items, and `rlexp show {name}=ITEM` one.")
        names = {name for choices in known.values() for name in choices}
        raise UserError(f"Nothing is named {name!r}. {suggest(name, names)}")
    for group in found:
        _show(group, registry.choose(group, name, known[group]), arguments.config_dir)


def _show(group: str, choice: registry.GroupOption, own_folders: list[Path]) -> None:
    print(f"{group}={choice.name}, from {choice.source}\n{catalogue.summary(group, choice)}\n")
    if group in catalogue.BASES | catalogue.FIXED:
        schema, node = catalogue.options(group, choice.name, own_folders)
        if facts := catalogue.facts(schema):
            print(facts)
        _print_options(schema, node, f"{group}.")
    if choice.file:
        print(f"\n{choice.file}:\n{choice.file.read_text(encoding='utf-8-sig')}")


def _print_options(schema: type[BaseModel], node: dict[str, Any], prefix: str) -> None:
    for option in catalogue.described(schema, node, prefix):
        print(f"  {option.key} = {option.value}\n      {option.about}".rstrip())
