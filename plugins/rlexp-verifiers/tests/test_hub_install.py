"""Installs from a stand-in Hub on loopback, with the real uv.

Most tests resolve against a stand-in index whose releases of verifiers are empty, which keeps them fast.
"""

import ast
import asyncio
import hashlib
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import write
from packaging.specifiers import SpecifierSet
from rlexp_verifiers import cache, releases, uv_tool
from rlexp_verifiers.generations import find, read_modules
from rlexp_verifiers.install import install

from rlexp import Fault, UserError

KEY = "dummy-hub-key-123"
CLASSIC = "def load_environment(): pass\n"
OLD = CLASSIC + "class E:\n    async def env_response(self, messages, state):\n        return [], state\n"
V1 = "import verifiers.v1 as vf\nclass Words(vf.Taskset): pass\n__all__ = ['Words']\n"
SCRIPT = (
    "import asyncio, sys; from rlexp_verifiers.install import install;"
    "print(asyncio.run(install(sys.argv[1], may_install=True)).python)"
)


def wheel(folder, name, version, source, metadata=""):
    """Also the body of the build backend in `project`, so it imports what it needs."""
    import zipfile

    module = name.replace("-", "_")
    info, file = f"{module}-{version}.dist-info", f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{file}", "w") as packed:
        packed.writestr(f"{module}.py", source)
        packed.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}")
        packed.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        packed.writestr(f"{info}/RECORD", "")
    return file


def project(folder, before="pass"):
    write(f"{folder}/pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "make"\nbackend-path = ["."]\n')
    write(f"{folder}/code.txt", CLASSIC + "MARK = 'first'\n")
    build = f"import os\n{before}\ndef build_wheel(to, *_, **__):\n"
    build += "    return wheel(to, 'my-env', '1.0', open('code.txt').read())\n"
    write(f"{folder}/make.py", inspect.getsource(wheel) + build)
    return folder


def archive(folder, inside="."):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.add(folder, inside)
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    """A page is bytes, JSON, a status, or a URL to redirect to."""

    def do_GET(self):
        site, path, key = self.server, self.path.partition("?")[0], self.headers.get("Authorization")
        site.seen.append((path, key))
        page = site.pages.get(path, 404)
        if path in site.private and key != f"Bearer {KEY}":
            page = 401 if key else 404
        body = page if isinstance(page, bytes) else json.dumps(page if isinstance(page, dict) else key).encode()
        self.send_response(page if isinstance(page, int) else 302 if isinstance(page, str) else 200)
        if isinstance(page, str):
            self.send_header("Location", page)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.private, self.seen = {}, set(), []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def upload(self, name, version, source="", metadata=""):
        file = wheel(".", name, version, source, metadata)
        body = self.pages[f"/files/{file}"] = Path(file).read_bytes()
        link = f'<a href="/files/{file}#sha256={hashlib.sha256(body).hexdigest()}">{file}</a>'
        self.pages[f"/simple/{name}/"] = self.pages.get(f"/simple/{name}/", b"") + link.encode()
        return f"{self.url}/files/{file}"

    def describe(self, slug, version, **fields):
        paths = [f"/api/v1/environmentshub/{slug}/@{name}" for name in (version, "latest")]
        self.pages |= dict.fromkeys(paths, {"data": {"semantic_version": version, **fields}})  # noqa: RUF024
        return paths

    def publish(self, version="1.0", source=CLASSIC, metadata="Requires-Dist: verifiers>=0.1.4\n", **fields):
        url = self.upload("my-env", version, f"{source}MARK = {version!r}\n", metadata)
        self.describe("ann/my-env", version, **{"wheel_url": url} | fields)

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serving():
    site = Site()
    threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield site
    finally:
        site.stop()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    shared = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "uv")
    monkeypatch.setenv("UV_CACHE_DIR", os.environ.get("UV_CACHE_DIR", str(shared)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("PRIME_API_KEY", "dummy")  # or a stored one is read
    with serving() as site:
        monkeypatch.setenv("PRIME_API_BASE_URL", f"{site.url}/api/v1")
        yield site


@pytest.fixture
def index(hub, monkeypatch, tmp_path):
    """Only pip's configuration names it."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "PRIME_API_KEY"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with serving() as site:
        write("pip/pip.conf", f"[global]\nindex-url = {site.url}/simple\n")
        for version in ("0.1.7", "0.1.10", "0.3.1", "0.4.0"):
            site.upload("verifiers", version)
        yield site


def get(spec="ann/my-env", may_install=True, **options):
    return asyncio.run(install(spec, may_install=may_install, **options))


def ask(installed, code):
    done = subprocess.run([installed.python, "-I", "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def version(installed, name="verifiers"):
    return ask(installed, f"from importlib.metadata import version; print(version({name!r}))")


def mark(installed):
    return ask(installed, f"import {installed.module} as m; print(m.MARK)")


def test_public_wheel_gets_our_pin_and_says_so_once(hub, index, capsys):
    hub.publish()
    found = get()
    assert (found.module, found.generation, found.label) == ("my_env", "classic", "ann/my-env@1.0")
    assert (mark(found), version(found)) == ("1.0", "0.3.1")
    assert "installing my-env 1.0, verifiers==0.3.1" in capsys.readouterr().err
    assert get() == found
    assert capsys.readouterr().err == ""
    assert shutil.which("uv", path=found.variables()["PATH"])


def test_pinned_version_stays_and_latest_moves(hub, index):
    hub.publish("1.0")
    first = get()
    hub.publish("1.1")
    hub.seen.clear()
    assert (get("ann/my-env@1.0"), hub.seen) == (first, [])
    assert (mark(get()), mark(first)) == ("1.1", "1.0")


def test_pinned_version_from_the_hubs_index_beats_a_namesake(hub, index):
    index.upload("my-env", "1.0", CLASSIC + "MARK = 'namesake'")
    for number in ("1.0", "1.1"):
        hub.publish(number, wheel_url=None, install_index_url=f"{hub.url}/simple/")
    assert mark(get("ann/my-env@1.0")) == "1.0"
    hub.pages["/files/my_env-1.1-py3-none-any.whl"] += b"damage"
    with pytest.raises(Fault, match="checksum"):
        get()


def test_two_owners_of_one_name_and_url_dependencies(hub, index):
    hub.publish()
    ann = get()
    helper = hub.upload("helper", "3.0")
    hub.publish(source=CLASSIC + "import helper\n")
    url = f"{hub.url}/files/my_env-1.0-py3-none-any.whl"
    hub.describe("bob/my-env", "1.0", wheel_url=url, url_dependencies=[f"helper @ {helper}"])
    bob = get("bob/my-env")
    assert bob.python != ann.python
    assert version(bob, "helper") == "3.0"


@pytest.mark.parametrize("inside", [".", "my_env-1.0"])
def test_private_source_and_the_key_stays_with_the_hub(hub, index, monkeypatch, capsys, inside):
    source = project("secret", before="assert 'PRIME_API_KEY' not in os.environ")
    paths = hub.describe("ann/my-env", "1.0", visibility="PRIVATE", tracked_package_url=f"{hub.url}/track")
    hub.pages |= {"/track": "/again", "/again": f"{index.url}/store?signature=a%2Fb"}
    hub.private = {*paths, "/track", "/again"}
    index.pages["/store"] = archive(source, inside)
    with pytest.raises(UserError, match=r"404.*PRIME_API_KEY"):
        get()
    write(".prime/config.json", json.dumps({"api_key": "stale-key"}))
    with pytest.raises(UserError, match="401") as refused:
        get()
    assert "stale-key" not in str(refused.value)
    monkeypatch.setenv("PRIME_API_KEY", KEY + "\n")
    assert mark(get()) == "first"
    assert ("/store", None) in index.seen
    assert {key for _, key in index.seen} == {None}
    assert KEY not in "".join(capsys.readouterr())
    assert not [file for file in cache.root().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("page", "kind", "words"),
    [
        (404, UserError, "ann/my-env@latest .404.: it is unknown"),
        (402, UserError, "payment"),
        (503, Fault, "503"),
        (b"<html>", Fault, "does not describe"),
        ({"data": None}, Fault, "does not describe"),
        ({"data": {}}, Fault, "no version"),
        ({"version": "1.0"}, UserError, "no wheel or source"),
        ({"version": "1.0", "package_url": "/api/v1/environmentshub/ann/my-env/@latest"}, Fault, "cannot be unpacked"),
        ("/api/v1/environmentshub/ann/my-env/@latest", Fault, "without end"),
    ],
)
def test_what_the_hub_refuses_or_garbles(hub, index, page, kind, words):
    hub.pages["/api/v1/environmentshub/ann/my-env/@latest"] = page
    with pytest.raises(kind, match=words):
        get()


@pytest.mark.parametrize("spec", ["", "a/b/c", "ann/", "ann/env@", "env@1.0", "./missing", "gone.whl", "--upgrade"])
def test_bad_ids_ask_nobody(hub, index, spec):
    with pytest.raises(UserError, match=r"env\.id"):
        get(spec)
    assert hub.seen == index.seen == []


def test_forbidden_then_offline(hub, index, capsys):
    hub.publish()
    with pytest.raises(UserError, match=r"env\.install=false"):
        get(may_install=False)
    assert (hub.seen, cache.root().exists()) == ([], False)
    found = get()
    hub.stop()
    index.stop()
    assert get(may_install=False) == get("ann/my-env@1.0") == get() == found
    assert "Using the installed ann/my-env@1.0" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"env\.install=false"):
        get(may_install=False, generation="old")
    with pytest.raises(Fault, match="unreachable"):
        get("ann/other")


def test_requirement_with_extras_from_pips_index(index):
    index.upload("helper", "3.0")
    index.upload("more", "2.0")
    needs = "Provides-Extra: env\nRequires-Dist: helper; extra == 'env'\n"
    for number in ("1.0", "1.1"):
        index.upload("my-env", number, OLD + f"MARK = {number}", needs)
    found = get("my-env[env]==1.0", extra=["more"])
    assert (found.generation, mark(found)) == ("old", "1.0")
    assert [version(found, name) for name in ("verifiers", "helper", "more")] == ["0.1.7", "3.0", "2.0"]
    with pytest.raises(UserError, match="Could not fetch no-such-env"):
        get("no-such-env")
    index.stop()
    assert get("my-env[env]==1.0", extra=["more"]) == found
    with pytest.raises(Fault, match="Could not fetch"):
        get("other-env")


def test_the_pin_overrides_the_package_and_the_user_overrides_both(index, capsys):
    file = wheel(".", "my-env", "1.0", CLASSIC, "Requires-Dist: verifiers==0.1.9\n")
    assert version(get(file)) == "0.1.10"
    assert "verifiers==0.1.9, which is overridden" in capsys.readouterr().err
    assert version(get(file, generation="old")) == "0.1.7"
    assert version(get(file, extra=["verifiers==0.4.0"])) == "0.4.0"


def test_the_users_own_release_needs_no_other_in_the_index(index, capsys):
    del index.pages["/simple/verifiers/"]
    index.upload("verifiers", "0.1.12")
    file = wheel(".", "my-env", "1.0", f"import verifiers\n{CLASSIC}", "Requires-Dist: verifiers==0.1.12\n")
    assert version(get(file, extra=["verifiers==0.1.12"])) == "0.1.12"
    assert "overridden" not in capsys.readouterr().err


def test_a_package_for_another_python_asks_uv_for_one(index, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # uv tries every Python on it
    index.upload("my-env", "1.0", CLASSIC, "Requires-Python: >=3.99\n")
    with pytest.raises(UserError, match=r"3\.99"):
        get("./my_env-1.0-py3-none-any.whl")


def test_an_edited_folder_is_installed_again(index):
    first = get(project("envs/mine"))
    write("envs/mine/build/left.txt", "by a build")
    assert get("./envs/mine").python == first.python
    write("envs/mine/code.txt", CLASSIC + "MARK = 'second'\n")
    with pytest.raises(UserError, match=r"env\.install=false"):
        get("envs/mine", may_install=False)
    assert (mark(get("envs/mine")), mark(first)) == ("second", "first")


def test_a_failed_install_is_never_used_and_hides_passwords(hub, index, monkeypatch):
    hub.publish(metadata="Requires-Dist: late\n")
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//token-1:password-1@") + "/simple")
    index.pages["/simple/late/"] = 500
    with pytest.raises(Fault, match="late") as failed:
        get()
    assert "token-1" not in str(failed.value)
    assert "password-1" not in str(failed.value)
    with pytest.raises(UserError, match=r"env\.install=false"):
        get(may_install=False)
    del index.pages["/simple/late/"]
    index.upload("late", "1.0")
    assert version(get(), "late") == "1.0"


def test_a_hung_build_times_out(index):
    with pytest.raises(Fault, match=r"within 0\.5 s"):
        get(project("./slow", before="import time; time.sleep(600)"), timeout=0.5)
    assert not list(cache.root().glob("*.at-*"))


def start(spec):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, spec], stdout=-1, stderr=-1, text=True)


def gated(hub):
    """A private environment whose build touches `started`, then waits for `go`."""
    started, go = Path("started").resolve(), Path("go").resolve()
    wait = f"import time\nopen('{started}', 'a').write('x')\n"
    wait += f"for _ in range(1200):\n    time.sleep(0 if os.path.exists('{go}') else 0.05)"
    hub.pages["/source"] = archive(project("gated", before=wait))
    hub.describe("ann/my-env", "1.0", package_url=f"{hub.url}/source")
    first = start("ann/my-env")
    while not started.exists():
        assert first.poll() is None, first.communicate()
        time.sleep(0.02)
    return first, go


def test_two_runs_install_once(hub, index):
    first, go = gated(hub)
    second = start("ann/my-env")
    assert "waiting for another run" in second.stderr.readline()
    go.touch()
    (one, told), (other, told_too) = first.communicate(timeout=120), second.communicate(timeout=120)
    assert one == other == f"{get().python}\n"
    assert (told + told_too).count("installing my-env 1.0") == 1
    assert [path for path, _ in hub.seen].count("/source") == 1


def test_a_killed_run_leaves_nothing_in_the_way(hub, index):
    first, go = gated(hub)
    first.kill()
    first.communicate(timeout=60)
    go.touch()
    with pytest.raises(UserError, match=r"env\.install=false"):
        get(may_install=False)
    assert mark(get()) == "first"


def test_pips_settings_become_uvs(index, monkeypatch, tmp_path):
    write(".pip/pip.conf", "[global]\nindex_url = http://127.0.0.1/weak\ntimeout = 9.5\n")
    write("pip/pip.conf", f"[install]\nextra-index-url =\n  {index.url}/more\n  {tmp_path.as_uri()}/missing\n")
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/strong")
    monkeypatch.setenv("PIP_FIND_LINKS", "pip missing")
    found = uv_tool.index_variables()
    assert (found["UV_DEFAULT_INDEX"], found["UV_INDEX"]) == (f"{index.url}/strong", f"{index.url}/more")
    assert (found["UV_FIND_LINKS"], found["UV_HTTP_TIMEOUT"]) == ((tmp_path / "pip").as_uri(), "9")
    monkeypatch.setenv("UV_INDEX_URL", f"{index.url}/own")
    assert not {"UV_DEFAULT_INDEX", "UV_INDEX"} & set(uv_tool.index_variables())


def test_no_index_uses_only_local_wheels(index, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", ".")
    wheel(".", "my-env", "1.0", CLASSIC)
    assert version(get("my-env")) == "0.3.1"
    assert version(get(project("./mine"))) == "0.3.1"
    assert index.seen == []


DICTS = "def reward(completion):\n    m = completion[-1]\n    return isinstance(m, dict) and m.get('content')"
CALLS = "def reward(completion): return [call.function.name for call in completion[-1]['tool_calls']]"
# Where releases differ: what each has beyond `ToolEnv` and `v1.Taskset`.
LIBRARY = {
    "0.1.7": {"__init__.py": "ToolRubric", "envs/textarena_env.py": "class TextArenaEnv: ..."},
    "0.1.14": {"v1/__init__.py": "update Env"},
    "0.3.1": {"legacy/__init__.py": "stop", "legacy/envs/gym.py": "Gym", "v1/__init__.py": "Env"},
}


async def unpack(release):
    for name, text in (own := LIBRARY.get(release, {})).items():
        write(f"{release}/verifiers/{name}", text)
    for name, text in {"__init__.py": "envs ToolEnv", "v1/__init__.py": "Taskset"}.items():
        write(f"{release}/verifiers/{name}", f"{text} {own.get(name, '')}")
    return Path(release)


@pytest.mark.parametrize(
    ("source", "declared", "expected"),
    [
        (CLASSIC, ">=0.1.4", "0.3.1"),
        (OLD, ">=0.1.4", "0.1.7"),
        (OLD, ">=0.1.8", "0.3.1"),
        (CLASSIC, "<0.1.8", "0.1.7"),
        (CLASSIC, "==0.1.5.post0", "0.1.6.post0"),
        (CLASSIC, "==0.1.12.*", "0.1.14"),
        (CLASSIC, ">=9", "0.3.1"),
        (CLASSIC + "class E:\n def is_completed(self, messages, state): 0", "", "0.1.7"),
        (CLASSIC + "class E:\n def is_completed(self, state): 0", "", "0.3.1"),
        (CLASSIC + "import verifiers as vf\nvf.ToolRubric, vf.ToolEnv", ">=0.1.4", "0.1.7"),
        (CLASSIC + "from verifiers.envs.textarena_env import TextArenaEnv", "", "0.1.7"),
        (CLASSIC + "from verifiers.envs.gym import Gym\n" + DICTS, "", "0.3.1"),
        (CLASSIC + "import verifiers as vf\nvf.NoReleaseHasIt", "", "0.3.1"),
        (CLASSIC + DICTS, ">=0.1.8", "0.1.10"),
        (CLASSIC + DICTS, ">=0.1.11", "0.3.1"),
        (CLASSIC + DICTS + " or m.content", "", "0.3.1"),
        (CLASSIC + CALLS, ">=0.1.4", "0.1.6.post0"),
        (CLASSIC + "import verifiers.v1 as vf\nvf.update", "", "0.1.14"),
        (CLASSIC + "import verifiers.v1 as vf\nvf.Env(taskset=0)", "", "0.1.14"),
        (V1, "", "0.4.0"),
        (V1, "<0.4", "0.4.0"),
    ],
)
def test_the_declaration_and_the_source_choose_the_release(source, declared, expected):
    modules = {"my_env": ast.parse(source)}
    _, api = find(modules, "my-env", "", "auto")
    generation, release = asyncio.run(releases.choose(api, list(modules.values()), SpecifierSet(declared), unpack))
    assert release == expected and release in releases.RELEASES[generation]


def located(name, module="", generation="auto"):
    return find(read_modules(Path("files")), name, module, generation)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"my_env.py": V1 + CLASSIC}, ("my_env", "classic")),
        ({"my_env.py": V1 + "from verifiers.v1 import load_environment"}, ("my_env", "v1")),
        ({"my_env/__init__.py": "from .a import Words\n__all__ = ['Words']", "my_env/a.py": V1}, ("my_env", "v1")),
        ({"my_env/__init__.py": "from .a import *", "my_env/a.py": CLASSIC}, ("my_env", "classic")),
        ({"lib/__init__.py": "", "lib/gym.py": CLASSIC, "lib/bad.py": "def ("}, ("lib.gym", "classic")),
    ],
)
def test_the_source_decides(files, expected):
    for name, text in files.items():
        write(f"files/{name}", text)
    assert located("My-Env") == expected


def test_the_user_decides_what_the_source_cannot():
    write("files/a.py", "class NotOne:\n    def load_environment(self): pass")
    with pytest.raises(UserError, match="verifiers environment"):
        located("lib")
    assert located("lib", "a", "v1") == ("a", "v1")
    write("files/a.py", CLASSIC)
    write("files/b.py", CLASSIC)
    with pytest.raises(UserError, match=r"env\.module to one of: a, b"):
        located("lib")
    assert located("lib", "b") == ("b", "classic")


def test_a_third_party_wheel_from_the_hub_with_the_real_library(hub):
    fetch = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "sophistry-bench-sprint==0.1.6"]
    subprocess.run(fetch, check=True, timeout=300)
    file = next(Path().glob("*.whl"))
    hub.pages[f"/{file}"] = file.read_bytes()
    hub.describe("ann/sophistry-bench-sprint", "0.1.6", wheel_url=f"{hub.url}/{file}")
    found = get("ann/sophistry-bench-sprint@0.1.6")
    assert (found.module, found.generation, version(found)) == ("sophistry_bench_sprint", "classic", "0.3.1")


@pytest.mark.slow
def test_v1_installs_its_harness_before_the_first_rollout(hub, monkeypatch, tmp_path):
    hub.publish(source=V1)
    for name, value in uv_tool.index_variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))  # the script's place, and so its environment, is new
    found = get()
    assert (found.generation, version(found)) == ("v1", "0.4.0")
    (script,) = tmp_path.rglob("runtimes/scripts/*.py")
    find = [uv_tool.find_uv_bin(), "python", "find", "--script", script]
    python = subprocess.run(find, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    subprocess.run([python, "-I", "-c", "import mcp, openai"], check=True, timeout=300)
