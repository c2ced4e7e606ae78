"""Moves the downloads of a tests/test.sh to set-up, which has the network. The rest of it then runs without."""

import re
import shlex
from dataclasses import dataclass, field

from rlexp.core.sandbox import Run
from rlexp.sandboxes.setup import SCRATCH

# Where boxes cannot write.
TOOLS = "/usr/local/lib/rlexp-tests"
# Only a name with versions and extras. A path, a URL or a variable may depend on what the agent did.
_PACKAGE = r"""['"]?\w[\w.+:,=<>~!\[\]*-]*['"]?"""
_QUIET = r"-y|-q+|--yes|--quiet"
_APT = re.compile(
    rf"(?:DEBIAN_FRONTEND=\w+ )?apt(?:-get)? (?:(?:{_QUIET}) )*"
    rf"(?:update(?: (?:{_QUIET}))*|install(?P<packages>(?: (?:{_QUIET}|--no-install-recommends|{_PACKAGE}))+))"
)
_PIP = re.compile(
    r"(?:pip3?|python3? -m pip) install"
    rf"(?: (?:{_QUIET}|-U|--upgrade|--no-cache-dir|--break-system-packages|(?!\S*\.(?:whl|gz|zip)\b){_PACKAGE}))+"
)
_GET_UV = re.compile(r"curl -\w+ https://astral\.sh/uv/(?:([\d.]+)/)?install\.sh \| (?:ba)?sh")
_USE_UV = re.compile(r"""(?:source|\.) "?(?:\$HOME|~|/root)/\.local/bin/env"?""")
_UVX = re.compile(
    r"uvx(?P<options>(?: (?:-p|-w|--python|--with|--from|--index|--index-strategy|--extra-index-url)[ =][^\s$`]+)*)"
    r" (?P<program>\w[\w.-]*)(?:(?:@|==)(?P<version>[\d.]+))?(?= |$)"
)
_CHOOSES_PYTHON = re.compile(r"^\s*(?:source|\.) |^[^#]*(?:\bactivate\b|\bPATH=)")
_HEREDOC = re.compile(r"""(?<!<)<<-?\s*['"]?(\w+)""")
# uv's own package, from the index that pip uses. An image without pip borrows Debian's for the moment.
_UV = f"""set -e; mkdir -p {SCRATCH}; cd {SCRATCH}
python3 -m pip --version || {{{{ apt-get update; apt-get download python3-pip; dpkg -x python3-pip*.deb .; }}}}
PYTHONPATH=$PWD/usr/lib/python3/dist-packages python3 -m pip install --target {TOOLS} {{}}"""
_UV_SETTINGS = (
    f"set -e; export UV_PYTHON_INSTALL_DIR={TOOLS}/python\n"
    '[ -z "$PIP_INDEX_URL" ] || export UV_INDEX_URL="${UV_INDEX_URL:-$PIP_INDEX_URL}"'
)


@dataclass(frozen=True)
class Prepared:
    steps: list[Run]
    # What is left of test.sh.
    text: str


def prepare(script: str, rest: str, has_apt: bool) -> Prepared:
    """`rest` is all the text of the tests. An indented line may be conditional, so it stays."""
    if has_apt and _GET_UV.search(script) and not re.search(r"\bcurl\b", _without_installs(rest)):
        script = re.sub(r"(?m)^(apt.* install .*?) curl(?!\S)", r"\1", script)  # it was there to fetch uv
    setup = _Setup(has_apt)
    lines = []
    closer = None
    for line in re.split(r"(?<!\\)\n", script):
        if closer or not line[:1].strip():
            closer = None if line.strip() == closer else closer
        elif heredoc := _HEREDOC.search(line):
            closer = heredoc[1]
        else:
            line = setup.take(line)
        lines.append(line)
        setup.has_own_python |= TOOLS not in line and _CHOOSES_PYTHON.search(line) is not None
    return Prepared(setup.steps, "\n".join(lines))


@dataclass
class _Setup:
    # This machine's own programs have no apt that a box could use.
    has_apt: bool
    steps: list[Run] = field(default_factory=list)
    # The script has chosen one, and set-up would install into another.
    has_own_python: bool = False
    _has_uv: bool = False

    def take(self, line: str) -> str:
        """What is left of a line, once set-up does its downloads."""
        command = re.sub(r"(?:[ \t]*\\\n)+\s*", " ", line).rstrip()
        if self.has_apt and all(found := [_APT.fullmatch(part) for part in command.split(" && ")]):
            words = [word for own in found if own for word in (own["packages"] or "").split()]
            if any(not word.startswith("-") for word in words):
                install = f"apt-get update && apt-get install -y {' '.join(words)}"
                self.steps.append(Run(install, env={"DEBIAN_FRONTEND": "noninteractive"}))
            return ":"
        if _PIP.fullmatch(command) and not self.has_own_python:
            self.steps.append(Run(command))
            return ":"
        if getting := _GET_UV.fullmatch(command):
            self._add_uv(getting[1])
            return f'export PATH="{TOOLS}/bin:$PATH"'
        if self._has_uv and _USE_UV.fullmatch(command):
            return ":"
        if uvx := _UVX.match(command):
            return f'PATH="{self._environment(uvx)}/bin:$PATH" {uvx["program"]}{command[uvx.end() :]}'
        return line

    def _add_uv(self, version: str | None) -> None:
        if not self._has_uv:
            self._has_uv = True
            self.steps.append(Run(_UV.format(f"uv=={version}" if version else "uv")))

    def _environment(self, uvx: re.Match[str]) -> str:
        """The one that `uvx` would make."""
        self._add_uv(None)
        folder = f"{TOOLS}/{len(self.steps)}"
        python = []
        tool = uvx["program"] + (f"=={uvx['version']}" if uvx["version"] else "")
        packages = []
        words = shlex.split(re.sub(r" (--[\w-]+)=", r" \1 ", uvx["options"]))
        for name, value in zip(words[::2], words[1::2], strict=True):
            if name in ("-p", "--python"):
                python = [name, value]
            elif name == "--from":
                tool = value
            else:
                packages += [value] if name in ("-w", "--with") else [name, value]
        uv = f"{TOOLS}/bin/uv"
        make = shlex.join([uv, "venv", "--no-project", *python, folder])
        fill = shlex.join([uv, "pip", "install", "--compile-bytecode", "--python", folder, tool, *packages])
        self.steps.append(Run(f"{_UV_SETTINGS}\n{make}\n{fill}"))
        return folder


def _without_installs(text: str) -> str:
    return re.sub(r"(?m)^(?:\s*#|apt.* install |curl -\w+ https://astral).*", "", text)
