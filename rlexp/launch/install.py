"""`rlexp install`: programs and SDKs go into rlexp's cache, each by itself, and plugins beside rlexp."""

import importlib.util
import shutil
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from rlexp.config import registry, shipped
from rlexp.config.build import validate
from rlexp.core import files
from rlexp.core.errors import Fault, UserError, suggest
from rlexp.core.machine import visible_gpus
from rlexp.core.options import Options
from rlexp.core.secrets import redact
from rlexp.core.seeds import digest
from rlexp.launch import word_lists
from rlexp.runtime import programs

SECONDS = 3600
TORCH = "torch==2.13.0"
MATHLIB = "https://github.com/leanprover-community/mathlib4"
MATHLIB_TAG = "v4.33.0"
CONDAS = ("micromamba", "mamba", "conda")


class Recipe(Options):
    """A folder of its own in the cache, with its programs in bin/."""

    about: str
    # From conda-forge. Without any, it is a virtual environment.
    conda: list[str] = []
    pip: list[str] = []
    # In place of `pip` where there is no GPU, beside the CPU build of torch.
    without_gpu: list[str] = []
    # Installed beside rlexp first.
    plugins: list[str] = []


OWN = {
    "lean": Recipe(about="Lean 4.33, for env=lean. It takes about 4 GB", conda=["lean4=4.33.0"]),
    "mathlib": Recipe(about="Mathlib for Lean 4.33, for env=minif2f. It needs git, and Lean from elan"),
    # With our torch. Stock TRL takes this release, and not that of the `vllm` extra.
    "vllm": Recipe(about="vLLM 0.32, for sampler=vllm on a GPU", pip=["vllm==0.32.0"]),
    "wordle": Recipe(about="Wordle and other word games, with NLTK's data", plugins=["textarena", "verifiers"]),
}


def available() -> dict[str, str]:
    found = {name: recipe.about for name, recipe in OWN.items()}
    for plugin in shipped.plugins():
        found[plugin.name] = plugin.project["description"]
        found |= {name: own["about"] for name, own in plugin.environments.items() if name != plugin.name}
    return found


def install(names: Sequence[str], gpu: bool | None) -> None:
    """`gpu` says whether the machines that will run the jobs have one. By default they are like this one."""
    plugins: dict[str, shipped.Plugin] = {}
    recipes = {}
    for name in (name.removeprefix("rlexp-") for name in names):
        plugin = _plugin_for(name)
        if name in OWN:
            recipes[name] = OWN[name]
            plugins |= {one.name: one for one in shipped.plugins() if one.name in OWN[name].plugins}
        elif not plugin:
            raise UserError(f"There is no {name!r} to install. {suggest(name, available())}")
        else:
            plugins[plugin.name] = plugin
            if own := plugin.environments.get(name):
                recipes[name] = validate(Recipe, own, f"tool.rlexp.environments.{name}")
    try:
        if plugins:
            _install_plugins(list(plugins.values()))
        for name, recipe in recipes.items():
            _set_up(name, recipe, bool(visible_gpus()) if gpu is None else gpu)
    except Timeout as error:
        raise Fault(f"Another install has held {error.lock_file} for {SECONDS} s. Stop it, and try again.") from None


def _plugin_for(name: str) -> shipped.Plugin | None:
    """By its own name, or by what it brings."""
    for plugin in shipped.plugins():
        brought = {option for group in registry.GROUPS for option in plugin.brings(group)}
        if name in (plugin.name, *plugin.environments, *brought):
            return plugin
    return None


def _install_plugins(plugins: list[shipped.Plugin]) -> None:
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install", "--quiet"]
    elif shutil.which("uv"):
        installer = ["uv", "pip", "install", "--quiet", "--python", sys.executable]
    else:
        raise UserError(f"This Python has neither pip nor uv. Run: {sys.executable} -m ensurepip")
    names = ", ".join(plugin.folder.name for plugin in plugins)
    print(f"Installing {names} beside rlexp…", flush=True)
    with _lock(f"install-{digest(sys.prefix)}"):
        _run([*installer, *(str(plugin.folder) for plugin in plugins)], names)


def _set_up(name: str, recipe: Recipe, gpu: bool) -> None:
    folder = files.cache_folder(name)
    on_cpu = bool(recipe.without_gpu) and not gpu
    packages = recipe.without_gpu if on_cpu else recipe.pip
    marker = folder / ".installed"
    wanted = "\n".join([*recipe.conda, *packages])
    with _lock(name):
        if marker.exists() and marker.read_text() == wanted:
            return print(f"{name} is in {folder} already.")
        print(f"Installing {name} into {folder}…", flush=True)
        marker.unlink(missing_ok=True)
        if name == "wordle":
            word_lists.fill(folder, partial(_conda, name))
        elif name == "mathlib":
            _mathlib(folder)
        elif recipe.conda:
            _conda(name, folder, recipe.conda)
        else:
            _run([sys.executable, "-m", "venv", str(folder)], name)
        python = str(folder / "bin/python")
        if on_cpu:
            _cpu_torch(python)
        if packages:
            _run([python, "-m", "pip", "install", "--quiet", *packages, *([TORCH] if on_cpu else [])], name)
        marker.write_text(wanted)


def _conda(name: str, folder: Path, arguments: list[str], env: Mapping[str, str] | None = None) -> None:
    if not (conda := next(filter(None, map(shutil.which, CONDAS)), None)):
        elan = " Or install Lean 4.33 with elan." if name == "lean" else ""
        raise UserError(f"{name} comes from conda-forge. Put micromamba, mamba or conda on the PATH.{elan}")
    verb = "install" if (folder / "conda-meta/history").exists() else "create"
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run([conda, verb, "--yes", "--quiet", "--prefix", str(folder), *channel, *arguments], name, env)


def _mathlib(folder: Path) -> None:
    """Its published build suits only the official Lean of its release, which elan's `lake` fetches."""
    if not (lake := shutil.which("lake") or shutil.which(Path("~/.elan/bin/lake").expanduser())):
        raise UserError("Mathlib needs elan's `lake`. Install elan, and run this again.")
    if not (folder / "lakefile.lean").exists():
        _run(["git", "clone", "--quiet", "--depth", "1", "--branch", MATHLIB_TAG, MATHLIB, str(folder)], "Mathlib")
    _run([lake, "exe", "cache", "get"], "Mathlib", cwd=folder)
    _run([lake, "build", "Mathlib"], "Mathlib", cwd=folder)


def _cpu_torch(python: str) -> None:
    """From a local wheel if pip has one, or else through uv, which knows where PyTorch publishes it."""
    pip = [python, "-m", "pip", "install", "--quiet"]
    try:
        programs.run([*pip, "--no-deps", "--no-index", f"{TORCH}+cpu"], SECONDS)
    except programs.ProgramFailed:
        _run([*pip, "uv"], "uv")
        _run(
            [python, "-m", "uv", "pip", "install", "--python", python, "--torch-backend", "cpu", "--no-deps", TORCH],
            "torch",
        )


def _lock(name: str) -> FileLock:
    files.cache_folder().mkdir(parents=True, exist_ok=True)
    return FileLock(files.cache_folder(f".{name}.lock"), timeout=SECONDS)


def _run(argv: list[str], what: str, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> None:
    try:
        programs.run(argv, SECONDS, cwd=cwd, env=env)
    except programs.ProgramFailed as failure:
        raise Fault(
            f"{what} could not be installed. Mend the cause, and run this again:\n{redact(failure.output)}"
        ) from None
