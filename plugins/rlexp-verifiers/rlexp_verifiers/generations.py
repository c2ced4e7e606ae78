"""Finds a package's environment, and whether that is a `load_environment` or a v1 taskset, without running its code."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import rlexp

Generation = Literal["old", "classic", "v1"]
GENERATIONS: tuple[Generation, ...] = get_args(Generation)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def read_modules(folder: Path) -> dict[str, ast.Module]:
    modules = {}
    for file in sorted(folder.rglob("*.py")):
        name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        with warnings.catch_warnings(action="ignore"):
            try:
                modules[name] = ast.parse(file.read_bytes())
            except (SyntaxError, ValueError):  # a template, or written for a newer Python
                modules[name] = ast.Module([], [])
    return modules


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """All below `node`, but for the insides of functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from in_scope(child)


def bound_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in in_scope(tree):
        if isinstance(node, FUNCTIONS):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom) and (node.level or (node.module or "").split(".")[0] != "verifiers"):
            names |= {alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def exported(tree: ast.Module) -> set[object]:
    lists = [
        node
        for node in in_scope(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and ast.unparse(node).startswith("__all__")
    ]
    return {item.value for node in lists for item in ast.walk(node) if isinstance(item, ast.Constant)}


def imports_v1(node: ast.AST) -> bool:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return False
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return any(f"{prefix}{alias.name}.".startswith("verifiers.v1.") for alias in node.names)


def environments(modules: dict[str, ast.Module]) -> dict[str, Generation]:
    """One that offers both APIs counts as classic, whose release of verifiers holds both."""
    nodes = [node for tree in modules.values() for node in ast.walk(tree)]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    tasksets = {node.name for node in classes if "Taskset" in " ".join([node.name, *map(ast.unparse, node.bases)])}
    names = {module: bound_names(tree) for module, tree in modules.items()}
    loaders = [module for module in modules if "load_environment" in names[module]]
    v1 = any(map(imports_v1, nodes))
    found: dict[str, Generation] = {}
    for module, tree in modules.items():
        if module in loaders or ("*" in names[module] and any(name.startswith(f"{module}.") for name in loaders)):
            found[module] = "classic"
        elif v1 and any(name in tasksets or str(name).endswith("Taskset") for name in exported(tree)):
            found[module] = "v1"
    return found


def find(modules: dict[str, ast.Module], name: str, module: str, generation: str) -> tuple[str, Generation]:
    """The module and generation of the distribution `name`. The user's choices win."""
    found = environments(modules)
    usual = name.lower().replace("-", "_")
    outermost = [one for one in found if not any(one.startswith(f"{other}.") for other in found)]
    if not module and usual not in found and len(outermost) > 1:
        raise rlexp.UserError(f"{name} holds several environments. Set env.module to one of: {', '.join(outermost)}.")
    module = module or (outermost[0] if outermost and usual not in found else usual)
    for known in GENERATIONS:
        if generation == known:
            return module, known
    if module not in found:
        fix = f"Set env.module to one of: {', '.join(found)}." if found else "Is env.id a verifiers environment?"
        raise rlexp.UserError(
            f"{name} has no module {module} with a load_environment function or a Taskset in __all__. {fix}"
            f" To load it anyway, set env.generation to one of: {', '.join(GENERATIONS)}."
        )
    return module, found[module]
