"""One run of a task's tests, in a box that the agent may have prepared against it."""

import codecs
import json
import math
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rlexp.core.errors import Crashed, shorten
from rlexp.core.sandbox import Box, Result
from rlexp.data.text import read_text
from rlexp.integrations.harbor.folder import Folder
from rlexp.sandboxes.box import walk

LOGS = "/logs/verifier"
REWARD_FILES = ("reward.json", "reward.txt")
CHORE_SECONDS = 120
# Far more of a log is read than is kept: a secret that has been cut in two can no longer be found.
TAIL_BYTES = 8000
_CLEAR = f"""
[ -d /logs ] && [ ! -L /logs ] || rm -f /logs
chmod u+rwx / /logs 2>/dev/null
for path in /tests {LOGS}; do [ -L $path ] || chmod -R u+rwx $path 2>/dev/null; done
rm -rf /tests {LOGS} && mkdir -p /tests {LOGS}
"""
# What an installer prints when it fails, and what follows from that.
_NO_TOOLS = "|".join([
    "could not resolve", "temporary failure (in name resolution|resolving)", "failed to lookup address", "EAI_AGAIN",
    "no matching distribution", "could not find a version that", "externally-managed-environment",
    "could not install packages", "unable to locate package", "failed to (fetch|download)", "could not (get|open) lock",
    "npm (ERR!|error) (network|code E[A-Z])", "curl: .[0-9]+. .*https:", "no module named .?(pytest|pip)([^_a-z]|$)",
    "(pytest|uvx?|pip3?|npm|npx|curl|wget|apt-get|conda): (command )?not found",
])  # fmt: skip
_REFUSED = "read-only file system|permission denied|not permitted|command not found|no module named|^sudo: "
_SERVES = re.compile(r"(?<!&)&\s*$|\b(?:nohup|setsid|service|daemon\w*|nginx)\b", re.MULTILINE)
_INSTALLS = re.compile(
    r"\b(?:pip3?|apt(?:-get)?|apk|dnf|yum|conda|npm|uv|cargo|gem)\b[^\n#]*\b(?:install|add|ci|sync)\b|\buvx "
)


@dataclass(frozen=True, kw_only=True)
class TestRun:
    value: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    # The end of what the tests printed, or why there is no value.
    reason: str
    timed_out: bool = False
    # Whether they said that a tool could not be installed, or is missing.
    lacks_tools: bool = False
    # Where they failed, the lines that name what was missing or refused.
    lacking: str = ""

    @property
    def passed(self) -> bool:
        return self.value is not None and self.value >= 1


class Broken(Exception):
    """The box works, but the tests gave no reward in it."""


async def run_tests(
    box: Box, task: Folder, script: str | None, env: Mapping[str, str], key: str, hide: Callable[[str], str]
) -> TestRun:
    """`script` stands in for test.sh. `hide` takes the secrets out of what the tests wrote."""
    seconds = task.config.verifier.timeout_sec
    try:
        if task.has_test_image:
            await box.exec(f"rm -rf {LOGS}; mkdir -p {LOGS}", seconds=CHORE_SECONDS)
        else:
            await _install(box, task.path / "tests", script)
        result = await run_script(box, "/tests/test.sh", f"{LOGS}/test-stdout.txt", seconds, env)
    except Broken as broken:
        return TestRun(reason=str(broken))
    await box.halt()
    if result.limit == "time":
        return TestRun(reason=f"the tests took more than {seconds:g} s", timed_out=True)
    look = f"tail -c {TAIL_BYTES} {LOGS}/test-stdout.txt; grep -qiE '{_NO_TOOLS}' {LOGS}/test-stdout.txt"
    log = await box.exec(look, seconds=CHORE_SECONDS)
    said = " ".join((hide(log.stdout)[-400:] + hide(result.stderr[-TAIL_BYTES:])[-200:]).split())
    ending = f"tests/test.sh exited with status {result.status}" + (f": {said}" if said else "")
    try:
        value, parts = await _reward(box, task.path / "tests", key, hide)
    except Broken as broken:
        return TestRun(reason=f"{broken} ({ending})")
    lacking = await what_was_lacking(box, f"{LOGS}/test-stdout.txt", hide) if value < 1 else ""
    return TestRun(value=value, parts=parts, reason=ending, lacks_tools=log.status == 0, lacking=lacking)


async def what_was_lacking(box: Box, log: str, hide: Callable[[str], str]) -> str:
    """The first lines in which a script met a limit of the box."""
    found = await box.exec(
        f"grep -aiE -m 2 '{_NO_TOOLS}|{_REFUSED}' {log} | cut -c -{TAIL_BYTES}", seconds=CHORE_SECONDS
    )
    return shorten(" ".join(hide(found.stdout).split()), 300)


async def run_script(box: Box, script: str, log: str, seconds: float, env: Mapping[str, str]) -> Result:
    """As Harbor does: by its first line, or else in bash. The output goes to a file, so no amount of it is too much."""
    return await box.exec(f"chmod +x {script}; bash -c {script} > {log} 2>&1", seconds=seconds, env=env)


async def upload(box: Box, folder: Path, entry: str) -> None:
    """To the root of the box. If the entry script was saved on Windows, so were the scripts beside it."""
    await box.upload(folder, f"/{folder.name}")
    first = (folder / entry).read_bytes()
    if (
        b"\r" in first.partition(b"\n")[0]
        or first.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE))
        or b"\0" in first[:4]
    ):
        for script in (file for file in _files(folder) if file.name.endswith(".sh")):
            await box.write(f"/{script.relative_to(folder.parent)}", read_text(script).encode())
        await box.exec(f"find /{folder.name} -name '*.sh' -exec chmod +x {{}} +", seconds=CHORE_SECONDS)


def _files(folder: Path) -> list[Path]:
    """No links: they could lead to any file of the host's."""
    return [path for path, status in walk(folder) if stat.S_ISREG(status.st_mode)]


def text_in(folder: Path) -> str:
    """Of all its files that are small enough to be scripts."""
    files = _files(folder) if folder.is_dir() else []
    return "\n".join(file.read_text("utf-8", "replace") for file in files if file.stat().st_size < 1 << 20)


def may_not_work_here(task: Folder) -> bool:
    """Whether its tests install tools, perhaps without a word, or its solution leaves a server running."""
    tests = (task.path / "tests/test.sh").read_text("utf-8", "replace")
    return bool(_INSTALLS.search(tests) or _SERVES.search(text_in(task.path / "solution")))


async def _install(box: Box, tests: Path, script: str | None) -> None:
    cleared = await box.exec(_CLEAR, seconds=CHORE_SECONDS)
    if cleared.status or cleared.limit or any([await box.read(f"{LOGS}/{name}") for name in REWARD_FILES]):
        raise Broken(f"/tests and {LOGS} could not be emptied: {shorten(cleared.stderr.strip())}")
    try:
        await upload(box, tests, "test.sh")
        if script:
            await box.write("/tests/test.sh", script.encode())
    except Crashed as error:  # as on a full disk
        raise Broken(str(error)) from None


async def _reward(box: Box, tests: Path, key: str, hide: Callable[[str], str]) -> tuple[float, dict[str, float]]:
    found = {name: data for name in REWARD_FILES if (data := await box.read(f"{LOGS}/{name}")) is not None}
    if not found:
        raise Broken(f"there is no reward.txt or reward.json in {LOGS}")
    # JSON wins, as in Harbor, unless the tests never speak of it: then it comes from the code that they ran.
    if len(found) > 1 and not any(b"reward.json" in file.read_bytes() for file in _files(tests)):
        del found["reward.json"]
    name, data = next(iter(found.items()))
    try:
        text = data.decode("utf-8-sig")
        rewards = json.loads(text) if name == "reward.json" else float(text)
        rewards = rewards if isinstance(rewards, dict) else {key: rewards}
        if not rewards or not all(map(math.isfinite, rewards.values())):
            raise ValueError
    except (ValueError, TypeError, OverflowError, RecursionError):
        held = hide(data[:TAIL_BYTES].decode(errors="replace"))
        raise Broken(f"{name} holds {shorten(repr(held), 80)}, which is no reward") from None
    if len(rewards) == 1 and key in ("reward", *rewards):
        return float(*rewards.values()), {}
    if key not in rewards:
        raise Broken(f"reward.json has no {key!r}; set env.reward_key to one of {shorten(', '.join(rewards))}")
    return float(rewards[key]), {part: float(value) for part, value in rewards.items() if part != key}
