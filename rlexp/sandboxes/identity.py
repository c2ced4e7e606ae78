"""Root makes boxes as another user: no process cap binds root, and it may write to the kernel's settings."""

import itertools
import os
import random
import shutil
import socket
import stat
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from rlexp.core.errors import Fault, UserError

OPT_OUT = "To run model output with no isolation at all, set sandbox=subprocess."
# Ranges of user ids that distributions leave unassigned.
SPARE_COUNT = 500
SPARE_USERS = itertools.cycle(random.sample(range(60600, 60600 + SPARE_COUNT), SPARE_COUNT))
# Boxes may share an id, as each has a user namespace, in which Linux 5.14 and later count its processes.
BOX_USERS = itertools.cycle(random.sample(range(61100, 61184), 84))


def bwrap() -> str:
    if sys.platform != "linux":
        raise UserError(f"This run executes model output, and {sys.platform} has no sandbox for it. {OPT_OUT}")
    if not (program := shutil.which("bwrap")):
        raise UserError(f"The sandbox needs bubblewrap. Install it (apt install bubblewrap). {OPT_OUT}")
    return program


def claim_user(held: ExitStack) -> int:
    """A user id that no other sandbox has, in any run of this network namespace, until `held` closes."""
    claim = held.enter_context(socket.socket(socket.AF_UNIX))
    for user in itertools.islice(SPARE_USERS, SPARE_COUNT):
        with suppress(OSError):
            claim.bind(f"\0rlexp-user-{user}")  # an abstract name, which the kernel frees even after a crash
            return user
    raise Fault(
        f"All {SPARE_COUNT} user ids for root's sandboxes are taken. Use fewer workers, or run as another user."
    )


def become(user: int, needed: Iterable[Path]) -> list[str]:
    """A prefix for a command, if we are root. Closed folders above the `needed` paths are replaced by open ones."""
    if os.geteuid() != 0:
        return []
    covers: list[Path] = []
    binds: list[str] = []
    for path in (path.resolve() for path in needed):
        above = list(reversed(path.parents))
        if closed := next((folder for folder in above if not folder.stat().st_mode & stat.S_IXOTH), None):
            covers += [] if closed in covers else [closed]
            binds += [word for folder in above[above.index(closed) + 1 :] for word in ("--dir", str(folder))]
            binds += ["--bind", str(path), str(path)]
    mounts = ["--dev-bind", "/", "/", *(word for folder in covers for word in ("--tmpfs", str(folder))), *binds]
    drop = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"]
    stay = ["sh", "-c", '"$@"; exit', "sh"]  # once no process is left among these mounts, their paths are lost
    return [bwrap(), *mounts, "--cap-add", "ALL", *drop, *stay] if covers else drop


def hand_over(folder: Path, user: int) -> None:
    if os.geteuid() == 0:
        os.chown(folder, user, user)
        for parent, folders, files in os.walk(folder):
            for name in folders + files:
                os.lchown(os.path.join(parent, name), user, user)
