"""env=python_tool, in the real sandbox."""

import asyncio
import os

import pytest
from helpers import descendants, play, running, tool_call, write_rows

from rlexp import Fault, Resources, Task
from rlexp.envs.python_tool import PythonTool
from rlexp.sandboxes.bubblewrap import Bubblewrap
from rlexp.verifiers.code import python

pytestmark = [pytest.mark.outside, pytest.mark.usefixtures("bubblewrap")]


def session(*cells, **options):
    async def run():
        env = PythonTool(**options)
        await env.setup(Resources(env=env, sandbox=Bubblewrap()))
        async with env.open(Task(prompt="")) as state:
            assert state._slot.process is None
            return [await state.python(cell) for cell in cells]

    return asyncio.run(run())


def test_variables_persist_and_output_and_errors_come_back():
    cells = {
        "x = 6\ndef f(): return x * 7": "(no output)",
        "import os, sys\nprint('é'); print('b', file=sys.stderr); os.system('echo c')\nf()": "é\nb\nc\n42",
        "print(1, end='')\n1 / 0": "1Error in line 2:\nZeroDivisionError: division by zero",
        "input()": "Error in line 1:\nEOFError: EOF when reading a line",
        "exit(0)": "Error in line 1:\nSystemExit: 0",
        "bytearray(2 << 30)": "Error in line 1:\nMemoryError",
        "import numpy; int(numpy.square(x))": "36",
    }
    *outputs, unparsed = session(*cells, "x +")
    assert outputs == list(cells.values())
    assert unparsed.endswith("SyntaxError: invalid syntax")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('so far')\nwhile True: pass", "so far\nError: Python hit the time limit (env.code_timeout=0.3)"),
        ("import time; time.sleep(600)", "hit the time limit"),
        ("while True: print('x' * 999)", "hit the output limit (env.output_mb=1)"),
        ("import os; os._exit(0)", "exited with status 0"),
    ],
)
def test_a_limit_or_an_exit_restarts_the_interpreter(code, words):
    _, ended, after = session("x = 1", code, "'x' in dir()", code_timeout=0.3, output_mb=1)
    assert (words in ended, "restarted" in ended, after) == (True, True, "False")


def test_the_code_is_in_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("DECOY", "secret")
    (decoy := tmp_path / "decoy").write_text("secret")
    assert session(f"import os\nos.path.exists({str(decoy)!r}), 'DECOY' in os.environ") == ["(False, False)"]


@pytest.fixture
def job(tiny):
    rows = write_rows("rows.jsonl", [{"problem": f"Compute {n}: 12345 * 6789.", "answer": 83810205} for n in range(2)])
    return ["env=python_tool", f"env.path={rows}", f"model.name={tiny}"]


def test_each_episode_has_its_own_interpreter_and_none_is_left(job):
    def write(prompt):
        results = [part.partition("</tool_response>")[0].strip() for part in prompt.split("<u><tool_response>")[1:]]
        calls = ["x = globals().get('x', 0) + 12345", "x * 6789"]
        return tool_call("python", code=calls[len(results)]) if len(results) < 2 else f"\\boxed{{{results[-1]}}}"

    before = set(descendants(os.getpid()))
    (group,) = play(job, write, size=2)
    assert [(len(episode.calls), episode.score.value) for episode in group.episodes] == [(3, 1), (3, 1)]
    assert not any(map(running, set(descendants(os.getpid())) - before))


def test_an_interpreter_that_cannot_start_is_an_error_and_no_zero(job, monkeypatch):
    def write(prompt):
        monkeypatch.setitem(python.ENVIRONMENT, "PYTHONHOME", "/nowhere")
        return tool_call("python", code="1")

    (episode,) = play(job, write)[0].episodes
    assert (episode.status, episode.score, "failed to start" in episode.error) == ("error", None, True)
    with pytest.raises(Fault, match="failed to start"):
        session()
