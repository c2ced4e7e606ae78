"""Linux namespaces through bubblewrap, with resource limits set inside them."""

import glob
import os
import shlex
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import PositiveInt

from rlexp.core.errors import UserError
from rlexp.core.sandbox import Command, Kit, Run, Spec
from rlexp.core.waiting import call
from rlexp.runtime.process import NoReply, PipedProcess
from rlexp.sandboxes.box import GuestBox
from rlexp.sandboxes.guest.shield import seccomp
from rlexp.sandboxes.identity import BOX_USERS, OPT_OUT, become, bwrap, claim_user, hand_over
from rlexp.sandboxes.link import PYTHON_OPTIONS, launch
from rlexp.sandboxes.pooled import Pooled
from rlexp.sandboxes.setup import kit_steps, run, set_up
from rlexp.sandboxes.snapshots import cached, cached_kit, key

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
# Short of memory, the kernel takes a checker before the driver.
EXPENDABLE = ("/bin/sh", "-c", 'echo 1000 2>/dev/null >/proc/self/oom_score_adj; exec "$@"', "sh")

PYTHON = "/usr/bin/python3"
# What else of /etc a box's programs need. None of it is secret.
ETC = (
    "ssl/certs",
    "ssl/openssl.cnf",
    "os-release",
    "debian_version",
    "terminfo",
    "mime.types",
    "protocols",
    "services",
)
NAMES = ("/etc/resolv.conf", "/etc/hosts")
OWN_ETC = {
    "passwd": "agent:x:1000:1000::/root:/bin/bash\n",
    "group": "agent:x:1000:\n",
    "hosts": "127.0.0.1 localhost box\n",
}
BOX_ENV = {
    "PATH": f"/usr/local/bin:{PATH}",
    "HOME": "/root",
    "USER": "agent",
    "LANG": "C.UTF-8",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",  # both install into the box's own /usr/local
    "NPM_CONFIG_PREFIX": "/usr/local",
}
SAVED = "/.snapshot"
SAVE = f"tar -C / -cf {SAVED}/files.tar --anchored {{}} . && chmod -R a+rX /usr/local {SAVED}"


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    writable: bool = False


class Bubblewrap(Pooled):
    """No network, no home folder, no environment variables; caps on memory, processes and disk. Linux only."""

    scratch_mb: PositiveInt = 64
    """For checkers, such as Lean's: the size of /tmp, the only place that they can write to."""
    readable: list[Path] = []
    """Further folders of this machine that boxes see, read-only and at the same path."""

    async def check(self) -> None:
        bwrap()
        probe = await self.spawn(Command(argv=["cat"]))
        try:
            await probe.ask({}, 30)
        except NoReply as error:
            raise UserError(
                f"bubblewrap cannot make a sandbox here; it {error}\nIt needs user namespaces, which some "
                f"containers and AppArmor profiles forbid. Allow them for bwrap. {OPT_OUT}"
            ) from error
        await probe.kill()

    async def spawn(self, command: Command) -> PipedProcess:
        with ExitStack() as held:
            process = await self._spawn(command, *_identity(held))
            process.on_exit(held.pop_all().close)
        return process

    async def _spawn(self, command: Command, isolation: list[str], drop_root: list[str]) -> PipedProcess:
        # RLIMIT_DATA, unlike RLIMIT_AS, leaves out read-only mappings of libraries.
        limits = ["prlimit", f"--data={command.memory_mb << 20}", f"--nproc={command.processes}", "--core=0"]
        start = [bwrap(), "--die-with-parent", "--new-session", *isolation]
        rest = [*self._mounts(command), "--chdir", "/tmp", *drop_root, *EXPENDABLE, *limits, "--", *command.argv]
        # Not --clearenv: bwrap itself is visible inside, so it must not hold our environment either.
        env = {"PATH": PATH, "HOME": "/tmp", **command.env}
        if not (rules := seccomp(None)):
            return await PipedProcess.start([*start, *rest], env)
        with tempfile.TemporaryFile() as file:
            os.pwrite(fd := file.fileno(), rules, 0)
            return await PipedProcess.start([*start, "--seccomp", str(fd), *rest], env, fds=[fd])

    def _mounts(self, command: Command) -> list[str]:
        mounts = ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
        mounts += ["--perms", "1777", "--size", str(self.scratch_mb << 20), "--tmpfs", "/tmp"]
        for path in (*(Path(name) for name in SYSTEM if os.path.exists(name)), *command.readable):
            for parent in reversed(path.parents[:-1]):  # made by hand, so that any user can pass through
                mounts += ["--dir", str(parent)]
            mounts += ["--ro-bind", str(path), str(path)]
        return [*mounts, "--remount-ro", "/"]

    async def _build(self, spec: Spec) -> list[Mount]:
        bwrap()
        if spec.image:
            raise UserError(
                f"This task asks for the image {spec.image}, and bubblewrap runs only this machine's programs. "
                "Set sandbox=apptainer or sandbox=docker; or, for env=harbor, env.image=host."
            )
        if not os.path.exists(PYTHON):
            raise UserError(f"A bubblewrap box needs {PYTHON}. Install it (apt install python3).")
        if missing := [path for path in self.readable if not path.is_absolute() or not path.exists()]:
            raise UserError(f"sandbox.readable takes absolute paths that exist, and {missing[0]} is not one.")
        mounts = []
        host = (os.path.realpath(PYTHON), self.readable)
        for kit in spec.kits:
            folder = await cached_kit(kit, host, spec.setup_seconds, partial(self._install, kit, spec.setup_seconds))
            mounts.append(Mount(folder, kit.path))
        if spec.setup:
            name = f"bubblewrap-{await call(key, spec.setup, spec.workdir, sorted(spec.env.items()), host)}"
            folder = await cached(name, spec.setup_seconds, partial(self._set_up, spec))
            mounts += [Mount(folder / "local", "/usr/local"), Mount(folder / "saved", SAVED)]
        return mounts

    async def _install(self, kit: Kit, seconds: float, folder: Path) -> None:
        async with self._box(Spec(), [Mount(folder, kit.path, writable=True)], building=True) as box:
            await set_up(box, kit_steps(kit), seconds)

    async def _set_up(self, spec: Spec, folder: Path) -> None:
        """/usr/local is shared by the boxes, read-only. The rest is saved as an archive, which each unpacks."""
        mounts = [Mount(folder / "local", "/usr/local", writable=True), Mount(folder / "saved", SAVED, writable=True)]
        for mount in mounts:
            mount.source.mkdir()
        async with self._box(spec, mounts, building=True) as box:
            await set_up(box, [Run("mkdir -p /usr/local/bin /usr/local/lib"), *spec.setup], spec.setup_seconds)
            shared = [SAVED, "/proc", "/dev", *NAMES, *(mount.target for mount in self._system())]
            await run(box, Run(SAVE.format(shlex.join(f"--exclude=.{path}" for path in shared))), spec.setup_seconds)

    @asynccontextmanager
    async def _start(self, spec: Spec, snapshot: list[Mount]) -> AsyncIterator[GuestBox]:
        # Set-up's files come on top of the episode's share.
        saved = sum((mount.source / "files.tar").lstat().st_size for mount in snapshot if mount.target == SAVED)
        async with self._box(spec, snapshot, size=(spec.disk_mb << 20) + 2 * saved) as box:
            if saved:
                await run(box, Run(f"tar -C / -xpf {SAVED}/files.tar"), self.start_seconds)
            await box.seal(spec)
            yield box

    @asynccontextmanager
    async def _box(
        self, spec: Spec, mounts: list[Mount], *, building: bool = False, size: int = 0
    ) -> AsyncIterator[GuestBox]:
        user = next(BOX_USERS)
        mounts = mounts + [Mount(path, str(path)) for path in self.readable]
        for mount in mounts:
            if mount.writable:
                hand_over(mount.source, user)
        prefix = become(user, [Path(bwrap()), *(mount.source for mount in mounts)])
        argv = [*prefix, bwrap(), "--unshare-all", "--unshare-user", "--new-session"]
        # As process 1 the guest cannot be killed from inside, and its end is the end of all else.
        argv += ["--as-pid-1", "--uid", "1000", "--gid", "1000", "--hostname", "box", "--cap-add", "CAP_DAC_OVERRIDE"]
        argv += [*([] if building else ["--size", str(size)]), "--tmpfs", "/"]
        for folder in ("/etc", "/etc/ssl"):  # mounts, so that none can be swapped for one with the host's parts forged
            argv += ["--size", str(16 << 20), "--tmpfs", folder]
        if online := building or self.network:
            argv += ["--share-net", *(word for name in NAMES for word in ("--ro-bind-try", name, name))]
        argv += ["--proc", "/proc", "--dev", "/dev", "--size", str(64 << 20), "--tmpfs", "/dev/shm"]
        argv += ["--remount-ro", "/dev", "--perms", "1777", "--dir", "/tmp", "--dir", "/var/tmp"]
        for mount in self._system():
            argv += ["--ro-bind", str(mount.source), mount.target] if mount.source not in self.readable else []
        argv += ["--tmpfs", "/usr/local", *([] if building else ["--remount-ro", "/usr/local"])]
        for mount in mounts:
            argv += ["--bind" if mount.writable else "--ro-bind", str(mount.source.resolve()), mount.target]
        async with launch([*argv, "--chdir", "/", PYTHON, *PYTHON_OPTIONS], {"PATH": PATH}, self.start_seconds) as link:
            box = GuestBox(link)
            await box.greet(spec.workdir, {**BOX_ENV, **spec.env}, capped=not building)
            for name, text in OWN_ETC.items():
                if not (online and name == "hosts"):
                    await box.write(f"/etc/{name}", text.encode())
            yield box

    def _system(self) -> list[Mount]:
        names = [*SYSTEM, *(f"/etc/{name}" for name in ETC), *glob.glob("/etc/java*"), *map(str, self.readable)]
        return [Mount(Path(name), name) for name in names if os.path.exists(name)]


def _identity(held: ExitStack) -> tuple[list[str], list[str]]:
    """bwrap's options, and a prefix for the command.

    The process limit does not bind root, even inside a user namespace. So root becomes a spare user, and
    one for each sandbox, as the limit counts by user. It does so inside, where its own files are mounted.
    """
    if os.geteuid() != 0:
        return ["--unshare-all"], []
    namespaces = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    capabilities = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    return namespaces + capabilities, become(claim_user(held), needed=())
