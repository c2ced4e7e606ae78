"""Chooses the release of verifiers that a package was written for, by what it declares and by what its source uses."""

import ast
import re
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rlexp_verifiers.generations import FUNCTIONS, Generation, in_scope

# Newest first. Each of the older ones is the last with some part of the API, which `SIGNS` names.
RELEASES: dict[Generation, list[str]] = {
    "old": ["0.1.7", "0.1.6.post0"],
    "classic": ["0.3.1", "0.1.14", "0.1.10"],
    "v1": ["0.4.0"],  # the chat harness of 0.3.1 fails under the `openai` that it installs
}
# Gives the folder into which a release is unpacked.
Unpack = Callable[[str], Awaitable[Path]]


async def choose(
    api: Generation, trees: list[ast.Module], declared: SpecifierSet, unpack: Unpack
) -> tuple[Generation, str]:
    """Of those that it allows, the newest that lacks the fewest of the names that it uses, and then of its `SIGNS`."""
    kinds: list[Generation] = ["v1"] if api == "v1" else ["classic", "old"]
    generations = {release: kind for kind in kinds for release in RELEASES[kind]}
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {name for tree in trees for name in names_used(tree)}
    lasts = [Version(release) for release, sign in SIGNS.items() if any(map(sign, nodes))]
    ranks = {}
    for release in allowed(list(generations), declared):
        folder = await unpack(release) if names else Path()
        too_new = sum(Version(release) > last for last in lasts)
        ranks[release] = sum(not has(folder, name) for name in names), too_new
        if not any(ranks[release]):
            break
    best = min(ranks, key=ranks.__getitem__)
    return generations[best], best


def allowed(releases: list[str], declared: SpecifierSet) -> list[str]:
    """If it allows none, the one that follows the newest version that it names."""
    if found := [release for release in releases if declared.contains(release)]:
        return found
    named = max(Version(clause.version.removesuffix(".*")) for clause in declared)
    later = [release for release in releases if Version(release).release >= named.release]
    return later[-1:] or releases[:1]


def names_used(tree: ast.Module) -> Iterator[str]:
    """In full, as in verifiers.envs.ToolEnv."""
    bound: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            bound |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            bound |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    bound = {alias: name.removesuffix(".*") for alias, name in bound.items() if name.partition(".")[0] == "verifiers"}
    yield from bound.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bound:
            yield f"{bound[node.value.id]}.{node.attr}"


def has(release: Path, name: str) -> bool:
    """The library exports lazily, so it is enough that the module mentions the name. 0.3.1 also looks in `legacy`."""
    parts = name.split(".")[1:]
    return any(_has(release / package, parts) for package in ("verifiers", "verifiers/legacy"))


def _has(module: Path, parts: list[str]) -> bool:
    if not parts:
        return True
    inner = module / parts[0]
    if inner.is_dir() or inner.with_suffix(".py").exists():
        return _has(inner, parts[1:])
    if parts[1:] and parts[0].islower():  # a module, and no class with an attribute
        return False
    source = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
    return source.exists() and parts[0] in re.findall(r"\w+", source.read_text(encoding="utf-8"))


def expects_call_objects(node: ast.AST) -> bool:
    """A reward function that reads tool calls only as OpenAI's objects. In 0.1.7 they became dicts."""
    if not (isinstance(node, FUNCTIONS) and "completion" in [argument.arg for argument in node.args.args]):
        return False
    code = ast.unparse(node)
    return bool(re.search(r"\.function\.(name|arguments)\b", code)) and "'function'" not in code


def has_old_signature(node: ast.AST) -> bool:
    """Before 0.1.8, `is_completed` took the messages, and `env_response` returned the state too."""
    if not isinstance(node, FUNCTIONS):
        return False
    if node.name == "is_completed":
        return len(node.args.args) >= 3
    if node.name != "env_response":
        return False
    returned = [child.value for child in in_scope(node) if isinstance(child, ast.Return)]
    pair = node.returns and ast.unparse(node.returns).lower().removeprefix("typing.").startswith("tuple[")
    return bool(pair) or any(isinstance(value, ast.Tuple) and len(value.elts) == 2 for value in returned)


def pairs_taskset_and_harness(node: ast.AST) -> bool:
    """Later releases have an `Env` too, which takes a config."""
    if not (isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Env"):
        return False
    return any(keyword.arg in ("taskset", "harness") for keyword in node.keywords)


def expects_dicts(node: ast.AST) -> bool:
    """A function that reads a message only if it is a dict. From 0.1.11 none is, and it would quietly find no reply."""
    if not isinstance(node, FUNCTIONS):
        return False
    code = ast.unparse(node)
    for name in map(re.escape, re.findall(r"isinstance\(([\w\[\]-]+), dict\)", code)):
        by_key = re.search(rf"\b{name}(\[|\.get\()'(role|content)'", code)
        by_attribute = re.search(rf"\b{name}\.(role|content)\b|attr\({name},", code)
        if by_key and not by_attribute:
            return True
    return False


# By the last release under which code with this sign works.
SIGNS = {
    "0.1.6.post0": expects_call_objects,
    "0.1.7": has_old_signature,
    "0.1.10": expects_dicts,
    "0.1.14": pairs_taskset_and_harness,
}
