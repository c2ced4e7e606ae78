"""Hydra's flags that name the primary config or show something, through Hydra's own code where that fits."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rlexp.config.grammar import PRIMARY, escaped, explained
from rlexp.core.errors import UserError, suggest
from rlexp.plan.compose import compose
from rlexp.plan.loader import Configs, read_yaml
from rlexp.plan.settings import Settings, spelt_out


def name_primary(arguments: Namespace) -> None:
    """--config-path and --config-name become an override, and the folder is searched for config groups."""
    name = arguments.config_name or "config"
    name += "" if name.endswith((".yaml", ".yml")) else ".yaml"
    folders = [arguments.config_path] if arguments.config_path else [*arguments.config_dir, Path()]
    if not (file := next(filter(Path.is_file, (folder.expanduser() / name for folder in folders)), None)):
        raise UserError(
            f"There is no {name} in {' or '.join(map(str, folders))}. Check --config-path and --config-name."
        )
    if "format" not in read_yaml(file) and (arguments.config_path or not arguments.config_dir):
        arguments.config_dir = [*arguments.config_dir, arguments.config_path or file.parent]
    arguments.words.append(f"{PRIMARY}={file.absolute()}")


def print_config(settings: Settings, arguments: Namespace) -> None:
    job = {key: value for key, value in settings.tree.items() if key != "hydra"}
    shown: Any = job
    if arguments.cfg != "job":
        words = [word for word in arguments.words if "=" in word or word.startswith("~")]
        node = compose(words, arguments.config_dir)["hydra"]
        if arguments.resolve:
            with explained():
                config = OmegaConf.create(escaped(job | {"hydra": node}))
                OmegaConf.resolve(config.hydra)
            node = OmegaConf.to_container(config.hydra)
        shown = {"hydra": node} | (job if arguments.cfg == "all" else {})
    package = arguments.package if arguments.package != "_global_" else None
    if package:
        shown = shown.get("variables", {}) | shown
        for part in package.split("."):
            if not isinstance(shown, dict) or part not in shown:
                known = shown if isinstance(shown, dict) else ()
                raise UserError(f"--package {package}: there is no {part}. {suggest(part, known)}")
            shown = shown[part]
    if not isinstance(shown, dict | list):
        return print(shown)
    print(
        f"# @package {package}\n" if package else "",
        yaml.safe_dump(shown, sort_keys=False, allow_unicode=True),
        sep="",
        end="",
    )


class _WholeConfig:
    """Hydra's loader, which here gives every key that the schemas have and not only those in files."""

    def __init__(self, configs: Configs, loader: Any, arguments: Namespace) -> None:
        self._configs = configs
        self._loader = loader
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _words(self, overrides: list[str]) -> list[str]:
        primary = [word for word in self._arguments.words if word.startswith(PRIMARY)]
        return primary + [word for word in overrides if "=" in word or word.startswith("~")]

    def _for_hydra(self, overrides: list[str]) -> list[str]:
        return self._configs.arguments(self._words(overrides), self._loader)

    def compute_defaults_list(self, config_name: str, overrides: list[str], run_mode: RunMode) -> Any:
        return self._loader.compute_defaults_list(config_name, self._for_hydra(overrides), run_mode)

    def get_group_options(self, *given: Any, **named: Any) -> Any:
        return self._loader.get_group_options(*given, **named | {"config_name": None, "overrides": None})

    def load_configuration(self, config_name: str, overrides: list[str], run_mode: RunMode, **_: Any) -> DictConfig:
        try:
            config = self._loader.load_configuration(config_name, self._for_hydra(overrides), run_mode)
            tree = spelt_out(compose(self._words(overrides), self._arguments.config_dir))[0]
        except UserError as error:
            raise ConfigCompositionException(str(error)) from None
        with open_dict(config):
            for key in tree.keys() - {"hydra"}:
                config[key] = escaped(tree[key], key)
        return config


def show(arguments: Namespace) -> None:
    """--info, --hydra-help and --shell-completion."""
    configs = Configs.of(arguments.words, arguments.config_dir)
    with configs.loader() as loader, _logging_as_it_was():
        hydra = Hydra("rlexp", _WholeConfig(configs, loader, arguments))  # type: ignore[arg-type]
        if arguments.info:
            hydra.show_info(arguments.info, configs.name, arguments.words)
        elif arguments.hydra_help:
            Hydra("rlexp", loader).hydra_help(None, get_args_parser(), Namespace(overrides=[]))
        else:
            with suppress(UserError):  # a half-typed line
                hydra.shell_completion(configs.name, [word for word in arguments.words if not word.startswith(PRIMARY)])


@contextmanager
def _logging_as_it_was() -> Iterator[None]:
    """Hydra prints through the root logger."""
    root = logging.getLogger()
    handlers = root.handlers[:]
    level = root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
