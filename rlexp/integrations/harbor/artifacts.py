"""Carries what an agent made from its box to a verifier's own."""

import io
import posixpath
import shlex
import tarfile
from collections.abc import Sequence
from pathlib import PurePosixPath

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
        try:
            await target.write(ARCHIVE, await call(_vetted, data, path))
        except Crashed as error:  # as on a full disk
            raise Broken(str(error)) from None
        place = shlex.quote(parent or ".")
        unpack = f"rm -rf -- {shlex.quote(path)} && mkdir -p {place} && tar -xf {ARCHIVE} -C {place} && rm {ARCHIVE}"
        if (result := await target.exec(unpack, seconds=CHORE_SECONDS)).status:
            raise Broken(f"{path} cannot be unpacked: {shorten(result.stderr)}")


def _vetted(data: bytes, path: str) -> bytes:
    """The archive is the agent's, so it is never unpacked on the host. What could lead outside `path` is left out."""
    name = posixpath.basename(path)
    kept = io.BytesIO()
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as given, tarfile.open(fileobj=kept, mode="w") as copy:
            if sum(member.size for member in given) > MAX_BYTES:
                raise Broken(f"{path} is over {MAX_BYTES >> 20} MB")
            for member in filter(lambda member: _stays_in(member, name), given):
                entry = tarfile.TarInfo(member.name)
                entry.type = tarfile.REGTYPE if member.isreg() else member.type
                entry.size = member.size if member.isreg() else 0
                entry.mode = member.mode & 0o755 | 0o600
                entry.mtime = member.mtime
                entry.linkname = member.linkname
                copy.addfile(entry, given.extractfile(member) if member.isreg() else None)
    except (tarfile.TarError, ValueError) as error:
        raise Broken(f"{path} cannot be unpacked: {error}") from None
    return kept.getvalue()


def _stays_in(member: tarfile.TarInfo, name: str) -> bool:
    own = PurePosixPath(member.name)
    link = PurePosixPath(member.linkname)
    if not own.is_relative_to(name) or ".." in (*own.parts, *link.parts):
        return False
    if member.issym():
        return not link.is_absolute() and len(own.parts) > 1
    return link.is_relative_to(name) if member.islnk() else member.isreg() or member.isdir()
