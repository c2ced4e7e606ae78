"""Installs a verifiers environment into a cached virtual environment of its own."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

import rlexp
from rlexp_verifiers import cache, releases, sources, uv_tool
from rlexp_verifiers.generations import GENERATIONS, Generation, find, read_modules
from rlexp_verifiers.uv_tool import scrub, uv

# Even the plain chat harness of v1 is a script with dependencies of its own, which uv installs at the first rollout.
WARM_UP = """
import asyncio
import verifiers.v1 as vf
from verifiers.v1.runtimes import provision_runtime

async def main():
    async with provision_runtime(vf.SubprocessConfig()) as runtime:
        await vf.load_harness(vf.harness_config_type("null")(id="null")).setup(runtime)

asyncio.run(main())
"""


@dataclass(frozen=True)
class Installed:
    python: Path
    module: str
    generation: Generation
    label: str

    def variables(self) -> dict[str, str]:
        """To add to the worker's. Without uv on its PATH, v1 downloads an installer and runs it."""
        return uv_tool.variables(self.python)


async def install(
    spec: str,
    *,
    may_install: bool,
    generation: str = "auto",
    module: str = "",
    extra: Sequence[str] = (),
    timeout: float = 1800,
) -> Installed:
    """Find `spec` in the cache, or install it there along with the requirements in `extra`."""
    if generation not in ("auto", *GENERATIONS):
        raise rlexp.UserError(f"env.generation={generation} is not one of: auto, {', '.join(GENERATIONS)}.")
    added = [requirement(text) for text in extra]
    try:
        async with asyncio.timeout(timeout):
            return await provide(spec.strip(), may_install, generation, module, added)
    except TimeoutError:
        raise rlexp.Fault(f"{scrub(spec)} was not installed within {timeout:g} s.") from None
    except OSError as error:
        raise rlexp.Fault(f"{scrub(spec)} could not be installed in {cache.root()}: {error}") from None


def requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise rlexp.UserError(f"{scrub(text)!r} is not a requirement, such as pillow or numpy<2.") from None


async def provide(spec: str, may_install: bool, generation: str, module: str, added: list[Requirement]) -> Installed:
    source = await sources.locate(spec, may_install)

    async def ensure(link: Path, proof: str, news: str, fill: Callable[[Path], Awaitable[None]]) -> Path:
        async def announced(folder: Path) -> None:
            cache.say(news)
            await fill(folder)

        if not (link / proof).exists():
            if not may_install:
                raise rlexp.UserError(
                    f"{source.label} is not installed in {cache.root()} as it is now and with these options, and"
                    " env.install=false forbids installing it. Run once with env.install=true."
                )
            await cache.build(link, proof, announced)
        return link.resolve()

    async def unpack(release: str) -> Path:
        library = await sources.locate(f"verifiers=={release}", may_install)
        news = f"fetching verifiers {release}, to see whether it has what {source.label} imports"
        return await ensure(library.link, "requirements", news, library.fetch) / "files"

    fetched = await ensure(source.link, "requirements", f"fetching {source.label}", source.fetch)
    package = sources.package(fetched)
    declared = on_verifiers(package, source.extras)
    modules = await asyncio.to_thread(read_modules, fetched / "files")
    module, chosen = find(modules, package.name, module, generation)
    release = releases.RELEASES[chosen][0]
    overruled = any(one.name == "verifiers" and (one.specifier or one.url) for one in added)
    if generation == "auto" and not overruled:
        chosen, release = await releases.choose(chosen, list(modules.values()), declared.specifier, unpack)
    pin = pinned(declared, release, added)
    wanted = (fetched / "requirements").read_text().splitlines() or [spec]
    if source.extras:
        wanted.append(f"{package.name}[{','.join(sorted(source.extras))}]")
    wanted += sorted({str(pin), *(str(one) for one in added if one.name != "verifiers")})
    python = interpreter(package)
    link = cache.entry(f"venv-{package.name}", source.link.name, wanted, chosen, python)
    listed = ", ".join([f"{package.name} {package.version}", *map(scrub, wanted[1:])])
    news = f"installing {listed} and their dependencies in {link} ({chosen} API). Their code runs as you, unsandboxed."
    if not (overruled or declared.specifier.contains(release)):
        news += f" It asks for {declared}, which is overridden."
    venv = await ensure(link, "bin/python", news, partial(make_venv, source.label, python, wanted, pin, chosen))
    source.remember()
    return Installed(venv / "bin/python", module, chosen, source.label)


def on_verifiers(package: Distribution, extras: frozenset[str]) -> Requirement:
    """All that the package asks of verifiers, as one requirement."""
    total = Requirement("verifiers")
    for one in map(requirement, package.requires or []):
        applies = not one.marker or any(one.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if one.name.lower() == "verifiers" and applies:
            total.extras |= one.extras
            total.specifier &= one.specifier
    return total


def pinned(declared: Requirement, release: str, added: list[Requirement]) -> Requirement:
    """Ours, unless the user has added a version of their own."""
    pin = Requirement(f"verifiers=={release}")
    pin.extras = set(declared.extras)
    for one in added:
        if one.name == "verifiers":
            pin.extras |= one.extras
            if one.specifier or one.url:
                pin.specifier = one.specifier
                pin.url = one.url
    return pin


def interpreter(package: Distribution) -> str:
    """Ours if the package allows it; else a range, for which uv finds or downloads one."""
    allowed = SpecifierSet(package.metadata.get("Requires-Python") or "")  # type: ignore[attr-defined]
    if allowed.contains("{}.{}.{}".format(*sys.version_info)):
        return os.path.realpath(sys.executable)
    return str(allowed & ">=3.11,<3.14")


async def make_venv(
    label: str, python: str, wanted: list[str], pin: Requirement, generation: Generation, folder: Path
) -> None:
    await uv(f"find Python {python} for {label}", "venv", "--no-project", "--python", python, folder, cwd=folder)
    own = folder / "bin/python"
    override = folder / "override.txt"
    override.write_text(str(pin))
    options = ["--python", str(own), "--no-sources", "--override", override.name, "-r", "-"]
    await uv(f"install {label}", "pip", "install", *options, cwd=folder, stdin="\n".join(wanted))
    override.unlink()
    if generation == "v1":
        what = f"prepare the harness of {label}"
        await uv_tool.run(what, own, "-I", "-c", WARM_UP, cwd=folder, more=uv_tool.variables(own))
