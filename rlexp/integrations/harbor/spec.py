"""What a task's box starts from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rlexp.core.errors import UserError
from rlexp.core.sandbox import Copy, Run, Spec
from rlexp.integrations.harbor.folder import Folder
from rlexp.integrations.harbor.replay import PREBUILD, Replay, last_workdir

HOST = "host"
_LOGS = Run("mkdir -p /logs/agent /logs/artifacts /logs/verifier")


def compose_file(context: Path) -> Path | None:
    return next(context.glob("*compose.y*ml"), None)


def make_spec(
    task: Folder, image: str | None, skip: str, inherited: Mapping[str, str], for_verifier: bool = False
) -> tuple[Spec, bool]:
    """`image` replaces the task's. Also says whether the result depends on `inherited`, the image's variables."""
    options = task.config.environment
    context = task.path / "environment"
    if for_verifier:
        own = task.config.verifier.environment
        named = (own.docker_image if own else "") if task.has_test_image else options.docker_image
        options = (own or options).model_copy(update={"docker_image": named})
        context = task.path / "tests" if task.has_test_image else context
    dockerfile = context / "Dockerfile"
    compose = compose_file(context)
    prebuilt = options.docker_image and not image
    if compose and not prebuilt:
        raise UserError(f"{compose}: a compose file cannot be replayed. If one container is enough: {PREBUILD}")
    spec = Spec(
        setup_seconds=options.build_timeout_sec,
        memory_mb=options.memory_mb or Spec.memory_mb,
        disk_mb=options.storage_mb or Spec.disk_mb,
    )
    base = options.docker_image
    workdir = options.workdir
    inherits = False
    if not dockerfile.is_file():
        if not (image or base):
            raise UserError(f"{task.path} has no environment/Dockerfile. Add one, or a docker_image, or set env.image.")
        if not compose and any(context.glob("*")):
            spec = replace(spec, setup=[Copy(context, workdir or spec.workdir)])
    elif prebuilt:
        workdir = workdir or last_workdir(dockerfile)
    else:
        replay = Replay(dockerfile, inherited, skip)
        base = replay.image
        workdir = workdir or replay.workdir
        inherits = replay.inherits
        spec = replace(spec, setup=replay.steps, env=replay.env)
    chosen = None if image == HOST else image or base
    return replace(spec, image=chosen, workdir=workdir or spec.workdir, setup=(*spec.setup, _LOGS)), inherits
