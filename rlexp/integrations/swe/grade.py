"""Runs in a task's box, as /tests/grade.py: the tests of the row in /tests/row.json, and their reward.

The image's own Python runs it, which may be 3.8.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

LOG = Path("/logs/verifier/output.txt")
R2E_TESTS = "/usr/local/lib/r2e"
SWEBENCH = "/opt/rlexp/swebench"
COLOUR = re.compile(r"\x1b\[[0-9;]*m|\r")


def run(script: str) -> str:
    """From a file, as a command in the script may read its standard input."""
    Path("/tests/run.sh").write_text(script, "utf-8")
    done = subprocess.run(["bash", "/tests/run.sh"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    sys.stdout.buffer.write(done.stdout)
    return done.stdout.decode(errors="replace")


def r2e_outcomes(output: str) -> dict[str, str]:
    """By test, from pytest's summary. The first of the three words that a line holds counts, wherever it stands."""
    _, *summaries = COLOUR.sub("", output).split("short test summary info")
    outcomes = {}
    for line in summaries[0].strip().split("\n") if summaries else ():
        for word in ("PASSED", "FAILED", "ERROR"):
            if word in line:
                outcomes[".".join(line.split("::")[1:]).partition(" - ")[0]] = word
                break
    return outcomes


def solves_r2e(row: dict[str, Any]) -> bool:
    """Every test must end as it did after the real commit, even one that failed then."""
    expected = json.loads(row["expected_output_json"])
    output = run(f"rm -rf r2e_tests; ln -s {R2E_TESTS}/r2e_tests .; exec bash {R2E_TESTS}/run_tests.sh")
    return r2e_outcomes(output) == {COLOUR.sub("", name).partition(" - ")[0]: end for name, end in expected.items()}


def solves_swebench(row: dict[str, Any]) -> bool:
    """The harness's own package reads the log."""
    sys.path.insert(0, SWEBENCH)
    from swebench.harness import constants, grading
    from swebench.types import TestSpec

    lines = row.pop("eval_script").split("\n")
    # The package distrusts a log in which nothing failed although the tests' command did.
    for place in [place for place, line in enumerate(lines) if constants.END_TEST_OUTPUT in line][:1]:
        lines[place] = f'tests_status=$?\n{lines[place]}\necho "{constants.TEST_EXIT_CODE}: $tests_status"'
    LOG.write_text(run("\n".join(lines)), "utf-8")
    prediction = {"instance_id": row["instance_id"], "model_patch": ""}
    report = grading.get_eval_report(TestSpec(eval_script_list=lines, **row), prediction, str(LOG), False)
    return report[row["instance_id"]]["resolved"]


if __name__ == "__main__":
    row = json.loads(Path("/tests/row.json").read_text("utf-8"))
    solved = solves_swebench(row) if "eval_script" in row else solves_r2e(row)
    LOG.with_name("reward.txt").write_text(str(int(solved)))
