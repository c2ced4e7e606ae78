"""Each probe runs inside the sandbox, against decoys that the test itself sets up."""

import asyncio
import itertools
import os
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import descendants, need, running, wait_for

from rlexp import UserError
from rlexp.core.errors import Fault
from rlexp.core.sandbox import Command
from rlexp.runtime.process import NoReply, PipedProcess
from rlexp.sandboxes import identity
from rlexp.sandboxes.bubblewrap import Bubblewrap
from rlexp.sandboxes.unisolated import Subprocess

pytestmark = pytest.mark.outside

PYTHON = Path(sys.executable).resolve()
SERVE = """
import json, os, socket, sys, time
for line in sys.stdin:
    try:
        exec(json.loads(line))
    except (OSError, MemoryError) as error:
        result = type(error).__name__
    print(json.dumps({"result": result}), flush=True)
"""
FORKS = """
result = 0
try:
    for _ in range(40):
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        result += 1
except BlockingIOError:
    pass
"""


def spawn(sandbox, **limits):
    return sandbox.spawn(Command(argv=[str(PYTHON), "-c", SERVE], readable=[Path(sys.base_prefix)], **limits))


def run(code, sandbox=None, **limits):
    async def main():
        process = await spawn(sandbox or Bubblewrap(scratch_mb=8), **limits)
        try:
            return (await process.ask(code, 20))["result"]
        finally:
            await process.kill()

    return asyncio.run(main())


def test_files_variables_and_ports_of_the_host_are_out_of_reach(bubblewrap, tmp_path, monkeypatch):
    monkeypatch.setenv("DECOY", "secret")
    (tmp_path / "decoy").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.create_connection({server.getsockname()}); result = 'reached'"
        assert run(connect, Subprocess()) == "reached"
        assert run(connect) == "ConnectionRefusedError"
    assert run(f"result = open('{tmp_path}/decoy').read()") == "FileNotFoundError"
    assert run("result = os.environ.get('DECOY')") is None
    assert run("result = os.geteuid()") != 0


def test_only_a_small_scratch_folder_can_be_written(bubblewrap):
    write = "result = open('{}', 'wb').write(bytes({} << 20))"
    assert run(write.format("/tmp/a", 1)) == 1 << 20
    for file, megabytes in (("/tmp/a", 20), ("/a", 1), ("/dev/shm/a", 1), (f"{sys.base_prefix}/a", 1)):
        assert run(write.format(file, megabytes)) in ("OSError", "PermissionError")


def test_memory_is_capped(bubblewrap):
    assert run("result = len(bytearray(50 << 20))", memory_mb=200) == 50 << 20
    assert run("result = len(bytearray(300 << 20))", memory_mb=200) == "MemoryError"


def test_memory_that_the_cap_would_miss_cannot_be_had(bubblewrap):
    code = """
import ctypes
libc = ctypes.CDLL(None)
result = [libc.memfd_create(b"a", 0), libc.shmget(0, 4096, 0o600), libc.msgget(0, 0o600), libc.semget(0, 1, 0o600)]
result += [libc.unshare(0x10000000), int(open("/proc/self/oom_score_adj").read())]
"""
    assert run(code) == [-1, -1, -1, -1, -1, 1000]


def test_processes_are_capped_for_each_sandbox_and_none_survives(bubblewrap, monkeypatch):
    async def main():
        users = list(itertools.islice(identity.SPARE_USERS, 500))
        monkeypatch.setattr(identity, "SPARE_USERS", iter(users))
        first = await spawn(Bubblewrap(), processes=10)
        monkeypatch.setattr(identity, "SPARE_USERS", iter(users))  # as another run that draws the same ids
        second = await spawn(Bubblewrap(), processes=10)
        forked = [(await process.ask(FORKS, 20))["result"] for process in (first, second)]
        pids = descendants(first.pid) + descendants(second.pid)
        await first.kill()
        await second.kill()
        return forked, pids

    forked, pids = asyncio.run(main())
    assert 7 <= min(forked) <= max(forked) <= 9
    assert len(pids) > sum(forked)
    wait_for(lambda: not any(map(running, pids)), 10)


def test_a_sandbox_that_ends_gives_its_user_id_back(bubblewrap, monkeypatch):
    need(os.geteuid() == 0, "only root's sandboxes take a user id")
    with ExitStack() as held:
        user = identity.claim_user(held)
        monkeypatch.setattr(identity, "SPARE_USERS", itertools.repeat(user))
        with pytest.raises(Fault, match="sandboxes are taken"):
            run("result = 1")
    assert [run("result = os.getuid()") for _ in range(2)] == [user, user]


def test_the_caps_hold_for_a_user_who_is_not_root(bubblewrap, monkeypatch):
    need(os.path.exists("/usr/bin/python3"), "there is no system Python that every user can run")
    if os.geteuid() == 0:
        start, nobody = (
            PipedProcess.start,
            [shutil.which("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"],
        )
        monkeypatch.setattr(os, "geteuid", lambda: 65534)
        monkeypatch.setattr(PipedProcess, "start", lambda argv, env, **more: start([*nobody, *argv], env, **more))
    command = Command(argv=["/usr/bin/python3", "-c", SERVE], processes=10, memory_mb=200)

    async def main():
        process = await Bubblewrap().spawn(command)
        results = [(await process.ask(code, 20))["result"] for code in (FORKS, "bytearray(300 << 20)")]
        await process.kill()
        return results

    forked, allocated = asyncio.run(main())
    assert (7 <= forked <= 9, allocated) == (True, "MemoryError")


@pytest.mark.parametrize(
    ("code", "message"),
    [("while True: print('x' * 65536, end='')", "wrote more than 64 MB"), ("sys.exit('it broke')", "it broke")],
)
def test_endless_output_and_a_crash_are_named(bubblewrap, code, message):
    with pytest.raises(NoReply, match=message):
        run(code)


def test_where_there_is_no_sandbox_the_user_is_told_how_to_opt_out(monkeypatch, tmp_path):
    def check(message):
        with pytest.raises(UserError, match=f"(?s){message}.*sandbox=subprocess"):
            asyncio.run(Bubblewrap().check())

    monkeypatch.setenv("PATH", str(tmp_path))
    check("Install it")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    os.chmod(tmp_path / "bwrap", 0o755)
    check("no namespaces")
    monkeypatch.setattr("rlexp.sandboxes.identity.sys", type("Mac", (), {"platform": "darwin"}))
    check("darwin has no sandbox")
