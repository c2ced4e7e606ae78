"""A row of R2E-Gym or SWE-bench as the files of a Harbor task."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from rlexp.core.errors import UserError
from rlexp.core.records import Columns
from rlexp.data.fields import text, unpacked
from rlexp.integrations.swe.grade import R2E_TESTS

REPOSITORY = "/testbed"
# Each harness's own limit for the tests.
R2E_SECONDS = 300
SWEBENCH_SECONDS = 1800
MEMORY_MB = 4096
DISK_MB = 4096
SWEBENCH_FIELDS = ("instance_id", "image", "repo", "version", "log_parser", "eval_type", "eval_script")
_TEST_FILE = re.compile(r"(^|/)(test_[^/]*$|[Tt]ests?/)|_test\.py$")


def task_files(row: Columns) -> tuple[str, dict[str, str]]:
    """The task's name, and its files by their paths."""
    if "expected_output_json" in row:
        return _r2e(row)
    if "eval_script" in row:
        return _swebench(row)
    raise UserError(
        "the row has neither expected_output_json, as in R2E-Gym, nor eval_script, as in the data sets of swebench 5. "
        "Use R2E-Gym/R2E-Gym-Subset or SWE-bench/SWE-bench_Verified."
    )


def _r2e(row: Columns) -> tuple[str, dict[str, str]]:
    statement = text(row, "problem_statement")
    issue = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", statement, re.DOTALL)
    steps = [
        f"ENV PATH={REPOSITORY}/.venv/bin:/root/.local/bin:/root/.cargo/bin:$PATH",
        f"RUN mkdir -p {R2E_TESTS} && mv /r2e_tests run_tests.sh {R2E_TESTS}",
        f"RUN find . {R2E_TESTS} -name __pycache__ -prune -exec rm -rf {{}} +",
    ]
    if not isinstance(expected := unpacked(row["expected_output_json"]), dict) or not expected:
        raise UserError("expected_output_json names no test, so any reply would pass. Leave the row out.")
    graded = {"expected_output_json": json.dumps(expected)}
    files = _task(issue[1] if issue else statement, text(row, "docker_image"), steps, graded, R2E_SECONDS)
    commit = unpacked(row.get("parsed_commit_content"))
    commands = []
    for number, change in enumerate(commit["file_diffs"] if commit else ()):
        path = change["header"]["file"]["path"]
        if _TEST_FILE.search(path) or change.get("is_binary_file"):
            continue
        if (change.get("plus_file") or {}).get("path") == "/dev/null":
            commands.append(shlex.join(["rm", "-f", "--", path]))
        else:
            files[f"solution/{number}"] = change["new_file_content"]
            commands.append(shlex.join(["install", "-D", "--", f"/solution/{number}", path]))
    if commands:
        files["solution/solve.sh"] = "\n".join(["#!/bin/bash", *commands, ""])
    return f"{text(row, 'repo_name')}-{text(row, 'commit_hash')[:12]}", files


def _swebench(row: Columns) -> tuple[str, dict[str, str]]:
    graded: dict[str, Any] = {name: text(row, name) for name in SWEBENCH_FIELDS}
    for name in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        if not isinstance(tests := unpacked(row.get(name.lower())), list):
            raise UserError(f"{name} is not a list of tests. Correct the row.")
        graded[name] = tests
    steps = ["ENV PATH=/opt/miniconda3/envs/testbed/bin:$PATH"]
    files = _task(text(row, "problem_statement"), graded["image"], steps, graded, SWEBENCH_SECONDS)
    if patch := row.get("patch"):
        files |= {"solution/patch": patch, "solution/solve.sh": "#!/bin/bash\ngit apply /solution/patch\n"}
    return graded["instance_id"], files


def _task(issue: str, image: str, steps: list[str], graded: dict[str, Any], seconds: int) -> dict[str, str]:
    if image.split() != [image]:
        raise UserError(f"{image!r} is not the name of an image. Correct the row.")
    limits = f"[environment]\nmemory_mb = {MEMORY_MB}\nstorage_mb = {DISK_MB}\nbuild_timeout_sec = 1800\n"
    return {
        "task.toml": f"[verifier]\ntimeout_sec = {seconds}\n{limits}",
        "instruction.md": f"Change the repository in {REPOSITORY} so that this issue is resolved.\n\n{issue.strip()}\n",
        "environment/Dockerfile": "\n".join([f"FROM {image}", f"WORKDIR {REPOSITORY}", *steps, ""]),
        # Not the repository's Python, which the agent can change.
        "tests/test.sh": '#!/bin/bash\n"$(PATH="/usr/bin:$PATH" command -v python3)" -I /tests/grade.py\n',
        "tests/grade.py": Path(__file__).with_name("grade.py").read_text("utf-8"),
        "tests/row.json": json.dumps(graded),
    }
