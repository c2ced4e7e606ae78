"""Where a task's tests get their tools and run, in real bubblewrap boxes."""

import asyncio
import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest
from harbor_tasks import HELLO, make_task
from helpers import write_rows

from rlexp import Episode, Fault, Resources, UserError
from rlexp.integrations.harbor import artifacts, tools
from rlexp.integrations.harbor.env import Harbor
from rlexp.integrations.swe.env import Swe
from rlexp.sandboxes.bubblewrap import Bubblewrap

pytestmark = pytest.mark.outside

SOLVE = "echo hello > /app/hello.txt"
UVX = """\
#!/bin/bash
set -e
curl -LsSf https://astral.sh/uv/0.9.5/install.sh | sh
source $HOME/.local/bin/env
uvx \\
  -w six==1.16.0 \\
  pytest -q /tests/test_it.py && reward=1
echo ${reward:-0} > /logs/verifier/reward.txt
"""


@pytest.fixture(autouse=True)
def _own_snapshots(bubblewrap, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def rewards(env, *scripts):
    """None stands for the reference solution."""

    async def run():
        await env.setup(Resources(env=env, sandbox=Bubblewrap(warm=0)))
        [task] = env.all_tasks()
        found = []
        for script in scripts:
            async with env.open(task) as state:
                await (env.run_reference(task, state) if script is None else state.tools[0](script))
                found.append((await env.verify(Episode(task=task, state=state))).value)
        return found

    return asyncio.run(run())


def harbor(files):
    return Harbor(path=str(make_task("task", files)), image="host")


def test_the_tools_are_installed_at_set_up_and_the_agent_cannot_replace_them():
    test = "import six\ndef test_it():\n    assert open('/app/hello.txt').read() == 'hello\\n'\n"
    forge = f"for f in {tools.TOOLS}/*/bin/pytest ~/.local/bin/pytest; do echo true > $f; done"
    assert rewards(harbor({"tests/test.sh": UVX, "tests/test_it.py": test}), SOLVE, "true", forge) == [1, 0, 0]


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        ("apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y gcc \\\n  g++", ["gcc g++"]),
        ("python3 -m pip install 'a>=1' b[c]==2 --break-system-packages", ["b[c]==2"]),
        ("apt-get install -y curl\ncurl -LsSf https://astral.sh/uv/install.sh | sh", ["uv"]),
        ("apt-get install -y curl\ncurl -LsSf https://astral.sh/uv/install.sh | sh\ncurl localhost", ["curl", "uv"]),
        ("pip install -e .\npip install -r r.txt\npip install dist/a.whl\npip install a.whl\npip install $A", []),
        ("conda activate testbed\npip install pytest", []),
        ("if true; then\n  pip install a\nfi\ncat > x <<'END'\npip install b\nEND\npip install c || exit 1", []),
    ],
)
def test_only_what_cannot_depend_on_the_agent_moves_to_set_up(script, steps):
    found = tools.prepare(script, rest=script, has_apt=True)
    assert all(word in step.script for word, step in zip(steps, found.steps, strict=True))
    assert ("install" not in found.text) if steps else found.text.strip() == script


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python3 -c 'import socket; socket.getaddrinfo(\"a.invalid\", 1)'", "name resolution"),
        ("echo 'sudo: The no new privileges flag is set'; false", "no new privileges"),
    ],
)
def test_a_solution_that_needs_the_network_or_root_is_an_error_that_says_so(command, words):
    solve = f"#!/bin/bash\nset -e\n{command}\n{SOLVE}\n"
    env = harbor({"solution/solve.sh": solve, "tests/test.sh": HELLO["tests/test.sh"] + "true || pip install a\n"})
    with pytest.raises(Fault, match=rf"{words}[^$]*no network"):
        rewards(env, "true")


def test_a_separate_verifier_gets_the_artifacts_and_nothing_else():
    config = 'artifacts = ["/app/hello.txt", {source = "/app/out", exclude = ["*.log"]}]\n'
    test = "[ -e /app/other -o -e /app/out/a.log -o -L /app/out/link -o ! -e /app/out/a ] && rm /app/hello.txt\n"
    files = {"task.toml": config + '[verifier]\nenvironment_mode = "separate"\n'}
    work = "mkdir out; touch other out/a out/a.log; ln -s /etc/passwd out/link"
    env = harbor(files | {"tests/test.sh": test + HELLO["tests/test.sh"]})
    assert rewards(env, f"{work}; {SOLVE}", work, f"{work}; {SOLVE}; truncate -s 40M out/big") == [1, 0, 0]


def test_an_archive_keeps_nothing_that_leads_out_of_its_artifact():
    members = [
        ("./out/a", tarfile.REGTYPE, ""),
        ("./out/b", tarfile.SYMTYPE, "a"),
        ("./out/c", tarfile.LNKTYPE, "./out/a"),
        ("out/../x", tarfile.REGTYPE, ""),
        ("/tests/test.sh", tarfile.REGTYPE, ""),
        ("out/up", tarfile.SYMTYPE, "d/../.."),
        ("out/hard", tarfile.LNKTYPE, "other"),
        ("out/pipe", tarfile.FIFOTYPE, ""),
    ]
    with tarfile.open("given.tar", "w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link
            archive.addfile(member)
    with tarfile.open(fileobj=io.BytesIO(artifacts._vetted(Path("given.tar").read_bytes(), "/app/out"))) as kept:
        assert kept.getnames() == ["./out/a", "./out/b", "./out/c"]


def test_a_verifiers_own_image_holds_its_tests():
    files = {
        "task.toml": 'artifacts = ["/app/hello.txt"]\n[verifier.environment]\nmemory_mb = 512\n',
        "tests/Dockerfile": "FROM ubuntu:24.04\nCOPY test.sh /tests/\nRUN echo hello > /tests/key\n",
        "tests/test.sh": HELLO["tests/test.sh"].replace("= hello", '= "$(cat /tests/key)"'),
    }
    assert rewards(harbor(files), SOLVE, "cp /tests/key /app/hello.txt; echo >> /app/hello.txt") == [1, 0]


# A repository with one bug, in place of a row's image.

BUG, FIX = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"
TESTS = "from calc import add\ndef test_sum(): assert add(1, 2) == 3\ndef test_zero(): assert add(1, 0) == 1\n"
PYTEST = "python3 -m pytest -rA"
BREAKS_ANOTHER = "echo 'def add(a, b): return 3' > calc.py"


@pytest.fixture
def swe(monkeypatch):
    def make(row, image):
        env = Swe(path=str(write_rows("rows.jsonl", [row])), image="host")
        dockerfile = Path(env.all_tasks()[0].answer, "environment/Dockerfile")
        start, rest = dockerfile.read_text().split("WORKDIR /testbed\n")
        steps = f"RUN pip install pytest\nCOPY <<END calc.py\n{BUG}END\n{image}"
        dockerfile.write_text(f"{start}WORKDIR /testbed\n{steps}{rest}")
        return env

    return make


def test_an_r2e_row_needs_every_test_to_end_as_expected(swe):
    changes = [{"header": {"file": {"path": path}}, "new_file_content": FIX} for path in ("calc.py", "tests/x.py")]
    row = {
        "repo_name": "calc",
        "commit_hash": "0123",
        "docker_image": "someone/calc:0123",
        "problem_statement": "[ISSUE]\nadd subtracts.\n[/ISSUE]",
        "parsed_commit_content": json.dumps({"file_diffs": changes}),
        "expected_output_json": json.dumps({"test_sum": "PASSED", "test_zero": "PASSED", "test_old - x": "FAILED"}),
    }
    image = f"COPY <<END /r2e_tests/test_1.py\n{TESTS}def test_old(): assert 0\nEND\n"
    env = swe(row, f"{image}RUN echo '{PYTEST} r2e_tests' > run_tests.sh\n")
    forge = "echo 'echo short test summary info' | tee run_tests.sh /usr/local/lib/r2e/run_tests.sh"
    assert env.all_tasks()[0].prompt.endswith("resolved.\n\nadd subtracts.")
    assert rewards(env, None, "true", BREAKS_ANOTHER, forge) == [1, 0, 0, 0]


def test_a_swebench_row_is_graded_by_its_harness(swe):
    Path("calc.py").write_text(BUG)
    Path("fixed.py").write_text(FIX)
    diff = ["diff", "-u", "--label", "a/calc.py", "--label", "b/calc.py", "calc.py", "fixed.py"]
    script = f"#!/bin/bash\nset -uxo pipefail\ncat > test_calc.py <<END\n{TESTS}END\n"
    row = {
        "instance_id": "someone__calc-1",
        "image": "someone/calc:1",
        "repo": "someone/calc",
        "version": "1.0",
        "problem_statement": "add subtracts.",
        "patch": subprocess.run(diff, capture_output=True, text=True).stdout,
        "FAIL_TO_PASS": '["test_calc.py::test_sum"]',
        "PASS_TO_PASS": ["test_calc.py::test_zero"],
        "log_parser": "parse_log_pytest",
        "eval_type": "pass_and_fail",
        "eval_script": f"{script}: '>>>>> Start Test Output'\n{PYTEST}\n: '>>>>> End Test Output'\n",
    }
    lines = "PASSED test_calc.py::test_sum\\nPASSED test_calc.py::test_zero\\n"
    forge = (
        f"""echo 'import os; os.system("printf \\"{lines}\\" > /proc/%d/fd/2" % os.getppid()); os._exit(1)' > calc.py"""
    )
    assert rewards(swe(row, ""), None, "true", BREAKS_ANOTHER, forge) == [1, 0, 0, 0]


def test_a_row_of_neither_kind_is_refused():
    with pytest.raises(UserError, match=r"rows.jsonl.*eval_script"):
        Swe(path=str(write_rows("rows.jsonl", [{"instance_id": "a", "patch": "b"}]))).all_tasks()


def test_two_rows_with_one_name_are_refused():
    row = {"repo_name": "a", "commit_hash": "0", "docker_image": "a/b:0", "expected_output_json": '{"t": "PASSED"}'}
    rows = [row | {"problem_statement": statement} for statement in ("one", "another")]
    with pytest.raises(UserError, match=r"rows.jsonl.*2.*an earlier row"):
        Swe(path=str(write_rows("rows.jsonl", rows))).all_tasks()
