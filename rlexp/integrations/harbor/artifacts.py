"""Carries what an agent made from its box to a verifier's own."""

import io
import posixpath
import shlex
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rlexp.core.errors import Crashed, shorten
from rlexp.core.sandbox import Box
from rlexp.core.waiting import call
from rlexp.integrations.harbor.folder import Artifact
from rlexp.integrations.harbor.verifier import CHORE_SECONDS, Broken

# Harbor carries this one unasked.
ALWAYS = Artifact(source="/logs/artifacts")
MAX_BYTES = 32 << 20
ARCHIVE = "/tmp/.rlexp-artifact.tar"


async def carry(artifacts: Sequence[Artifact], source: Box, target: Box) -> None:
    """Each goes to the path that it had. One that does not exist is the tests' to notice."""
    for artifact in (ALWAYS, *artifacts):
        path = posixpath.normpath(artifact.source)
        parent, name = posixpath.split(path)
        excluded = [f"--exclude={pattern}" for pattern in artifact.exclude]
        pack = shlex.join(["tar", "-cf", ARCHIVE, "-C", parent or ".", *excluded, f"./{name}"])
        script = f"rm -rf {ARCHIVE}; [ -e {shlex.quote(path)} ] || exit 100; {pack}"
        result = await source.exec(script, seconds=CHORE_SECONDS)
        if result.status == 100:
            continue
        if result.status or not (data := await source.read(ARCHIVE, MAX_BYTES)):
            raise Broken(f"{path} cannot be read, or is over {MAX_BYTES >> 20} MB: {shorten(result.stderr)}")
        with tempfile.TemporaryDirectory() as folder:
            await call(_unpack, data, folder, path)
            if (copy := Path(folder, name)).exists() and not copy.is_symlink():
                await target.exec(f"rm -rf -- {shlex.quote(path)}", seconds=CHORE_SECONDS)
                try:
                    await target.upload(copy, path)
                except Crashed as error:  # as on a full disk
                    raise Broken(str(error)) from None


def _unpack(data: bytes, folder: str, path: str) -> None:
    """The archive is the agent's. As in Harbor, special files and links that lead outside are left behind."""
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            if sum(member.size for member in archive) > MAX_BYTES:
                raise Broken(f"{path} is over {MAX_BYTES >> 20} MB")
            for member in archive:
                with suppress(tarfile.FilterError):
                    archive.extract(member, folder, filter="data")
    except (tarfile.TarError, KeyError) as error:
        raise Broken(f"{path} cannot be unpacked: {error}") from None
