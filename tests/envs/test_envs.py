import itertools
import json

import pytest
from helpers import data, lines, write_rows

from rlexp import Episode, UserError
from rlexp.data.fields import fill
from rlexp.envs.arithmetic import Arithmetic
from rlexp.envs.countdown import Countdown
from rlexp.envs.lean import Lean
from rlexp.envs.maths import Gsm8k, Math
from rlexp.rollout.tasks import Tasks

ROWS = [{"problem": "Café: 1, 2; or 3?", "answer": "007"}, {"problem": 'Say "a"\nlot', "answer": "1,000"}]
CSV = 'problem,answer\n"Café: 1, 2; or 3?",007\n"Say ""a""\nlot","1,000"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(file):
    return [(task.prompt, task.answer) for task in Math(path=str(file), holdout=0, prompt="{problem}").tasks("train")]


@pytest.mark.parametrize(("env", "least"), [(Arithmetic(), 200), (Countdown(), 200), (Lean(), 150)])
def test_generated_splits_share_no_content(env, least):
    train, held_out = env.tasks("train"), env.tasks("eval")
    assert len({task.id for task in held_out}) >= least
    assert not {task.content for task in train} & {task.content for task in held_out}


def test_a_plus_b_is_b_plus_a():
    tasks = Tasks(Arithmetic(), 0)
    drawn = {task.id for task in itertools.islice(tasks.training(), 2000)}
    assert not drawn & {"+".join(reversed(task.id.split("+"))) for task in tasks.held_out}


@pytest.mark.parametrize(
    ("response", "reward"),
    [("27", 1), ("13 + 14 = 27.", 1), ("**27**", 1), ("27.5", 0), ("-27", 0), ("127", 0), ("27 28 29", 0), ("", 0),
     ("9" * 5000, 0)],
)  # fmt: skip
def test_arithmetic(response, reward):
    env = Arithmetic()
    assert env.verify(Episode(task=env.task_from_row({"a": 13, "b": 14}), response=response)).value == reward


@pytest.mark.parametrize(
    ("response", "reward"),
    [("(8 - 2) * 3", 1), ("So 3 × (8 − 2) = 18.", 1), (r"\boxed{3 \times (8-2)}", 1), ("**3*(8-2)**", 1), ("18", 0),
     ("9 * 2", 0), ("8 + 8 + 2", 0), ("8 + 3 + 2", 0), ("8 ** 3 ** 2", 0), ("8 / (2 - 2)", 0), ("(" * 999 + "1+1", 0),
     ("3*(8-2) or 8+3-2", 0), ("3(8-2)", 0), ("-3*(8-2)", 0), ("0.3*(8-2)", 0), ("(8-2)*3.5", 0), ("(8-2)*3^2", 0),
     (r"\sqrt{3*(8-2)}", 0)],
)  # fmt: skip
def test_countdown(response, reward):
    env = Countdown()
    task = env.task_from_row({"numbers": [2, 3, 8], "target": 18})
    assert env.verify(Episode(task=task, response=response)).value == reward


@pytest.mark.parametrize("env", [Arithmetic(), Countdown(numbers=4)], ids=lambda env: type(env).__name__)
def test_every_reference_gets_full_reward(env):
    assert all(env.verify(Episode(task=task, response=env.reference(task))).correct for task in env.tasks("eval"))


def test_gsm8k_reads_the_real_files_and_scores_them(rlexp, tmp_path):
    env = Gsm8k(path=str(data("gsm8k")))
    assert (len(env.tasks("train")), len(env.tasks("eval"))) == (7473, 1319)
    assert all(task.answer.lstrip("-").isdigit() for task in env.tasks("train"))
    row = lines(data("gsm8k/test.jsonl"))[0]
    write_rows(tmp_path / "in.jsonl", [row | {"response": response} for response in (r"\boxed{18}", r"\boxed{19}")])
    assert rlexp("score", "env=gsm8k", "input=in.jsonl", "output_dir=out").status == 0
    assert [line["reward"] for line in lines("out/scores.jsonl")] == [1, 0]


def test_a_hub_id_goes_to_datasets_with_its_subset_and_splits(monkeypatch):
    import datasets

    def load_dataset(path, name, split):  # a stand-in for the hub
        if split == "validation":
            raise ValueError("Unknown split")
        return datasets.Dataset.from_list([{"question": f"{path} {name} {split}", "answer": "so\n#### 1,000"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    (task,) = Gsm8k(path="openai/gsm8k", subset="main", prompt="{question}").tasks("eval")
    assert (task.prompt, task.answer) == ("openai/gsm8k main test", "1000")
    with pytest.raises(UserError, match=r"(?s)Unknown split.*env.eval_split"):
        Gsm8k(path="openai/gsm8k", eval_split="validation").tasks("eval")


def test_one_file_is_split_by_content_whatever_its_order(tmp_path):
    rows = [{"problem": text, "answer": i} for i in range(50) for text in (f"Sum {i}", f" sum  {i}")]
    envs = [Math(path=str(write_rows(tmp_path / f"{step}.jsonl", rows[::step]))) for step in (1, -1)]
    held_out = [{task.answer for task in env.tasks("eval")} for env in envs]
    assert held_out[0] == held_out[1]
    assert len(held_out[0]) == 5
    assert not held_out[0] & {task.answer for task in envs[0].tasks("train")}


def test_a_template_never_shows_the_answer_and_a_misspelt_column_is_refused():
    row = {"problem": "2+2?", "level": 1, "answer": "2.5e3"}
    task = Math(prompt=r"{problem} \boxed{answer}").task_from_row(row)
    assert (task.prompt, task.answer) == (r"2+2? \boxed{answer}", "2500")
    with pytest.raises(UserError, match=r"Did you mean \{problem"):
        Math(prompt="{level} {problme}").task_from_row(row)


def test_a_template_replaces_columns_only_and_once():
    assert fill(r"{A} \boxed{} \frac{1}{2} {b}", {"a": "{b}", "b": 2}) == r"{b} \boxed{} \frac{1}{2} 2"


def test_a_misspelt_column_with_a_space_is_refused():
    with pytest.raises(UserError, match=r"Did you mean \{customer message\}"):
        fill("{Ticket ID}: {Customer Mesage}", {"Ticket ID": 1, "Customer Message": "Hello"})
    assert (
        fill("{choices} {choice 1} {the solution}", {"choices": "a", "solution": "b"}) == "a {choice 1} {the solution}"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace('"answer"', '" Answer"').encode("utf-16")),
        ("a.jsonl", JSONL.encode("utf-16-le")),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", ("My problems\n\n" + CSV + ",\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", 'Problem;ANSWER\n"Café: 1, 2; or 3?";007\n"Say ""a""\nlot";1,000'.encode()),
        ("a.tsv", 'problem\tanswer\nCafé: 1, 2; or 3?\t007\n"Say ""a""\nlot"\t1,000'.encode("utf-16")),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [(row["problem"], row["answer"]) for row in ROWS]


def test_parquet_and_small_numbers(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"problem": ["a"], "answer": [1e-7]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("a", "0.0000001")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"problem": "x"\n' + JSONL, "line 3: not valid JSON"),
        ("a.jsonl", JSONL + "\n7\n", "line 4: 7 is not an object"),
        ("a.jsonl", JSONL + '{"problem": "x"}', "line 3: there is no column 'answer', only problem"),
        ("a.jsonl", '{"problem": "x", "answer": null}', "line 1: 'answer' is empty"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", CSV + "x,1,000\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + '"x,1\n', "line 5: .*Close the quote"),
        ("a.csv", "problem,answer,Answer\na,1,2", "two columns are named 'answer'"),
        ("a.csv", CSV.encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.parquet", CSV, "not valid Parquet"),
        ("a.xls", CSV, "unknown ending"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)
