"""Hydra's grammar of overrides, with the exceptions that prompts and paths need."""

import itertools
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rlexp.config import shipped
from rlexp.config.tree import Tree, merge
from rlexp.core.errors import UserError, suggest

# Templates hold braces, commas and dollars, which all mean something to Hydra. These keys skip its grammar.
VERBATIM = re.compile(r"(^|[._])(prompt|pattern|header|prompts\.\w+)$")
_PATHS = re.compile(r"(^|[._])(path|dir|file|input|resume|fork|against|project|name|revision|(?<!dry_)run)$")
# Its values are lists of any text, such as [</answer>, "\n\n"], which YAML can read and Hydra cannot.
_YAML = "sampler.stop"
# `tracker=mlflow,wandb` is a list, never a sweep.
_LIST = "tracker"
# It holds the file that --config-path and --config-name name.
PRIMARY = "hydra.job.config_name"


def apply(tree: Tree, overrides: Sequence[str]) -> Tree:
    """Sets values. The schemas say which keys exist, so no key needs Hydra's `+`."""
    for override in overrides:
        *parents, last = key_of(override).split(".")
        node: Any = tree
        for parent in parents:
            node = node[_index(node, parent, override)] if isinstance(node, list) else node.setdefault(parent, {})
            if not isinstance(node, dict | list):
                raise UserError(f"{override}: {parent} is a single value with no keys. Set {parent}=VALUE.")
        slot = _index(node, last, override) if isinstance(node, list) else last
        is_there = isinstance(node, list) or slot in node
        if not override.startswith("~"):
            node[slot] = merge(node[slot] if is_there else None, value_of(override))
        elif is_there:
            del node[slot]
        else:
            raise UserError(f"{override}: there is no such key to remove. {suggest(last, node)}")
    return tree


def _index(items: list[Any], part: str, override: str) -> int:
    if not (part.isdecimal() and int(part) < len(items)):
        raise UserError(
            f"{override}: {part} is no place in a list of {len(items)}. Count from 0, or set the whole list."
        )
    return int(part)


def literal(text: str) -> str:
    """As a value in which OmegaConf finds no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(value: object) -> str:
    """As the value of an override."""
    return QuotedString(literal(value), Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)


def escaped(node: Any, key: str = "") -> Any:
    """For OmegaConf. `${hydra:KEY}` reads the tree's own `hydra` node, where Hydra's resolver reads a global."""
    if isinstance(node, dict):
        return {name: escaped(value, str(name)) for name, value in node.items()}
    if isinstance(node, list):
        return [escaped(item, key) for item in node]
    if isinstance(node, str):
        return literal(node) if VERBATIM.search(key) else re.sub(r"(?<!\\)\$\{hydra:\s*", "${hydra.", node)
    return node


def key_of(override: str) -> str:
    key, equals, _ = override.partition("=")
    if not (equals or key.startswith("~")) or not re.fullmatch(r"(\+{0,2}|~)[\w-]+([./][\w-]+)*(@[\w.-]+)?", key):
        raise UserError(f"Cannot read the argument {override!r}. Write KEY=VALUE, as in trainer.steps=10.")
    return key.lstrip("+~")


def parse(override: str) -> Override | None:
    """None for text that Hydra's grammar must not see, or cannot read."""
    if VERBATIM.search(key_of(override)) or key_of(override) in (_YAML, _LIST, PRIMARY):
        return None
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None


def value_of(override: str) -> Any:
    text = override.partition("=")[2]
    parsed = parse(override)
    if key_of(override) == _LIST:
        return re.findall(r"[^\s,\[\]'\"]+", text)
    if key_of(override) == _YAML and text.startswith("["):
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            raise UserError(f"""{override} is not a list. Write it as in '{_YAML}=["</answer>", "\\n"]'.""") from None
    if parsed is None and text[:1] + text[-1:] == "[]" and not VERBATIM.search(key_of(override)):
        raise UserError(
            f"""Cannot read the list in {override}. Quote each item, as in 'KEY=["a","b {{c}}"]', """
            "or for one text the whole: \"KEY='[a]'\"."
        )
    if parsed is None:
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
        return text[1:-1] if is_quoted else text
    if parsed.is_sweep_override() and key_of(override) == "env":
        raise UserError(f"{override} lists several values. Add -m to sweep them, or evaluate on 'eval.envs=[{text}]'.")
    if parsed.is_sweep_override():
        raise UserError(
            f"{override} lists several values. Add -m to sweep them, write [a,b] for a list, "
            "or quote text: \"KEY='a,b'\"."
        )
    value = parsed.value()
    # A folder named 007 or 1e-5 is not a number.
    return text if isinstance(value, int | float) and _PATHS.search(key_of(override)) else value


def is_sweep(override: str) -> bool:
    return bool((parsed := parse(override)) and parsed.is_sweep_override())


def swept(override: str, limit: int, options: Callable[[str], list[str]]) -> list[str]:
    """One override for each of its values, or for one more than the limit. `options` names those of a config group."""
    if not (parsed := parse(override)) or not parsed.is_sweep_override():
        return [override]
    if isinstance(glob := parsed.value(), Glob):
        if not (values := glob.filter(options(parsed.key_or_group))):
            raise UserError(f"{override} matches no option of a config group. See `rlexp list`.")
    elif parsed.is_interval_sweep():
        raise UserError(f"A grid cannot hold {override}. Add hydra/sweeper=optuna, or list values as in a,b,c.")
    elif not (values := list(itertools.islice(parsed.sweep_string_iterator(), limit + 1))):
        raise UserError(f"{override} has no value. Widen it.")
    return [f"{parsed.get_key_element()}={value}" for value in values]


def sweep(overrides: Sequence[str], limit: int, options: Callable[[str], list[str]]) -> list[list[str]]:
    """The overrides of each job of a `-m` command."""
    axes = [swept(override, limit, options) for override in overrides]
    if math.prod(map(len, axes)) > limit:
        raise UserError(f"A sweep has at most {limit:,} jobs. List fewer values, or split it.")
    return [list(job) for job in itertools.product(*axes)]


@contextmanager
def explained() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            yield
    except yaml.YAMLError as error:
        raise UserError(f"A config file is not valid YAML. Mend it at this place:\n{error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"A chosen config file is not UTF-8 ({error}). Save it as UTF-8.") from error
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is ???, which asks for a value. Set {error.full_key}=VALUE.") from error
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{error.full_key}: {cause}. Name a key that exists, or write \\${{ for text.") from error
    except (HydraException, ValueError) as error:
        missing = re.search(r"Could not find '(\w+)/([\w-]+)'", words := str(error).partition("Config search path")[0])
        if missing and (install := shipped.how_to_get(*missing.groups())):  # an experiment has picked it
            words = f"{missing[1]}={missing[2]} is a plugin that is not installed. {install}"
        raise UserError(words.strip()) from error
