"""A task's folder: its task.toml and its instruction."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError, model_validator

from rlexp.core.errors import UserError
from rlexp.data.text import read_text

# Benchmarks open their files with a marker that is meant for crawlers, not for the model.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*", re.IGNORECASE)
# What is opened by its name on the host. Any other link enters a box as a link, or is checked where it is copied.
_OPENED = (
    *("task.toml", "instruction.md", "environment", "environment/Dockerfile", "environment/.dockerignore"),
    *("tests", "tests/test.sh", "tests/Dockerfile", "tests/.dockerignore", "solution", "solution/solve.sh"),
)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}


class Section(BaseModel):
    """Keys that rlexp has no use for are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    env: dict[str, str] = {}


class AgentSection(Section):
    timeout_sec: PositiveFloat | None = None
    user: str = "root"


class VerifierSection(Section):
    timeout_sec: PositiveFloat = 600
    environment_mode: Literal["shared", "separate"] | None = None
    environment: "EnvironmentSection | None" = None
    collect: list[Any] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Artifact(Section):
    source: str
    exclude: list[str] = []
    service: str = "main"

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given


class EnvironmentSection(Section):
    docker_image: str = ""
    workdir: str = ""
    build_timeout_sec: PositiveFloat = 600
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    os: str = "linux"
    gpus: int = 0
    mcp_servers: list[Any] = []

    @model_validator(mode="before")
    @classmethod
    def _older_sizes(cls, table: Any) -> Any:
        for key in ("memory", "storage"):
            if isinstance(table, dict) and key in table:
                size = re.fullmatch(r"(\d*\.?\d+) ?([KMG])I?B?", str(table[key]).strip().upper())
                if not size:
                    raise ValueError(f'{key} = {table[key]!r} is not a size such as "2G" or "512M"')
                megabytes = int(float(size[1]) * _MEGABYTES[size[2]])
                if table.setdefault(f"{key}_mb", megabytes) != megabytes:
                    raise ValueError(f"{key} and {key}_mb disagree")
        return table


class Config(Section):
    metadata: dict[str, Any] = {}
    agent: AgentSection = AgentSection()
    verifier: VerifierSection = VerifierSection()
    environment: EnvironmentSection = EnvironmentSection()
    solution: Section = Section()
    steps: list[Any] = []
    artifacts: list[Artifact] = []

    @property
    def unsupported(self) -> list[str]:
        is_collected = self.verifier.collect or any(artifact.service != "main" for artifact in self.artifacts)
        needs = {
            "several steps": self.steps,
            "artifacts from hooks or other services": self.verifier.is_separate and is_collected,
            "a user of its own for the agent": self.agent.user not in ("root", "0"),
            "Windows": self.environment.os.lower() != "linux",
            "a GPU": self.environment.gpus,
            "MCP servers": self.environment.mcp_servers,
        }
        return [need for need, present in needs.items() if present]


@dataclass(frozen=True)
class Folder:
    path: Path
    config: Config
    instruction: str

    @classmethod
    def read(cls, path: Path) -> "Folder":
        _refuse_outward_links(path)
        config = _config(path / "task.toml")
        if config.unsupported:
            raise UserError(f"{path} needs {' and '.join(config.unsupported)}, which env=harbor does not offer.")
        for name in ("instruction.md", "tests/test.sh"):
            if not (path / name).is_file():
                raise UserError(f"{path} has no {name}. Add it.")
        instruction = _CANARY.sub("", read_text(path / "instruction.md")).strip()
        if not instruction:
            raise UserError(f"{path / 'instruction.md'} is empty. Say there what the agent is to do.")
        return cls(path, config, instruction)

    @property
    def has_test_image(self) -> bool:
        """Whether its verifier has an image of its own, which then holds the tests."""
        verifier = self.config.verifier
        is_named = verifier.environment and verifier.environment.docker_image
        return verifier.is_separate and bool(is_named or (self.path / "tests/Dockerfile").is_file())

    @property
    def has_solution(self) -> bool:
        return (self.path / "solution/solve.sh").is_file()


def _refuse_outward_links(task: Path) -> None:
    """A downloaded task must not be able to help itself to the user's files."""
    for name in _OPENED:
        if not (real := Path(os.path.realpath(task / name))).is_relative_to(task.resolve()):
            raise UserError(
                f"{task / name} is a link that leaves the task, for {real}. If you trust where the links lead, as to "
                "the blobs of a Hugging Face snapshot, make a copy without links (cp -rL TASKS COPY) and use that."
            )


def _config(file: Path) -> Config:
    try:
        return Config.model_validate(tomllib.loads(read_text(file)))
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}. Every task has one.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not valid TOML: {error}. Correct it.") from None
    except ValidationError as error:
        first = error.errors()[0]
        why = first["msg"].removeprefix("Value error, ")
        raise UserError(f"{file}: {'.'.join(map(str, first['loc']))}: {why}. Correct it.") from None


def find_tasks(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """At any depth, but not inside a task. One that lacks its task.toml is found too, and not lost quietly."""
    if (folder / "task.toml").exists() or ((folder / "instruction.md").exists() and (folder / "tests").is_dir()):
        yield folder
    elif (real := folder.resolve()) not in above:
        for name in sorted(os.listdir(folder)):
            if not name.startswith((".", "__MACOSX")) and (folder / name).is_dir():
                yield from find_tasks(folder / name, (*above, real))
