"""Each page's commands run in order, in one folder, with the page's own files, a tiny model and one step."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from endpoint import StandIn
from harbor_tasks import make_task
from helpers import ROOT, TEMPLATE, data, lines, make_model, write, write_rows
from manual import PAGES, commands_of, files_of, name_of

from rlexp.cli.main import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# A command that matches is not run here. Why not:
NOT_RUN = {
    r"^(serve|view)\b|env=remote": "it waits for another process, or for a reader",
    r"cluster=ours|runtime\.address": "it needs the reader's cluster",
    r"backend=|sampler\.gpus=4": "it needs GPUs, or a back end's service",
    r"env=atropos|env=hub|env=tau2|env\.project|spider/|Lichess/|clinc150": "it needs another project's code or data",
    r"oslo\.csv|questions\.csv": "it needs the reader's own station or database",
    r"sandbox=apptainer": "it pulls an image",
    r"models\.teacher\.base_url": "it needs a server with the teacher",
    r"^install ": "it changes this environment, or fills the cache",
    r"^resume=": "it needs a run that was stopped",
    r"model=smollm2-135m$": "it needs the real model",
    r"doubling": "test_new.py follows that page, with its pip install",
}
SMALL = {
    "train": "trainer.steps=1 trainer.tasks_per_step=2 trainer.group_size=2 eval.tasks=2 sampler.max_tokens=8",
    "eval": "eval.tasks=2 sampler.max_tokens=8",
    "rollout": "sampler.max_tokens=8",
    "slurm": "tracker=none",  # the tests' store is SQLite, which it refuses
    # A random model has no reply that is right.
    "datagen": "datagen.tasks=8 agent=oracle",
}
# A folder that has a hub id's name is read in its place.
HUB = {
    "openai/gsm8k": "gsm8k/test.jsonl",
    "nlile/hendrycks-MATH-benchmark": "math500/test.jsonl",
    "HuggingFaceH4/MATH-500": "math500/test.jsonl",
    "google/IFEval": "ifeval/input_data.jsonl",
    "google-research-datasets/mbpp/sanitized": "mbpp-sanitized/problems.jsonl",
}
GRADE = """
def score(response, answer):
    return response.strip() == str(answer)

def tidy(response):
    return response == response.strip()
"""
SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
"""
CALC = 'def evaluate(expression: str) -> str:\n    """Works out a sum."""\n    return "0"'


def runnable(page):
    return [words for words in commands_of(page) if not re.search("|".join(NOT_RUN), " ".join(words))]


def write_readers_data():
    """What the pages take a reader to have."""
    import pandas

    rows = [
        {"question": f"{n} + 1?", "problem": f"{n} + 1?", "answer": str(n + 1), "label": "bug", "response": "7"}
        for n in range(60)
    ]
    for name in ("tasks.csv", "tickets.csv"):
        pandas.DataFrame(rows).drop(columns="response").to_csv(name, index=False)
    pandas.DataFrame(rows).rename(columns={"answer": "solution"}).to_parquet("maths.parquet")
    for name in ("tasks.jsonl", "answers.jsonl", "test.jsonl", "aime.jsonl"):
        write_rows(name, rows)
    code = [{"prompt": f"Write f() = {n}.", "tests": [f"assert f() == {n}"], "response": "f = int"} for n in range(30)]
    write_rows("problems.jsonl", code)
    write_rows("responses.jsonl", code[:2])
    for number in range(30):
        make_task(f"tasks/{number}", {"instruction.md": f"Greet {number}."})
    for name, file in HUB.items():
        Path(name).mkdir(parents=True)
        for split, own in (("train", slice(20)), ("test", slice(20, 40))):
            write_rows(f"{name}/{split}.jsonl", lines(data(file))[own])


def write_readers_code(page):
    mine = (
        files_of(ROOT / "docs/tasks/agents.md")["mine.py"] + "\nfrom rlexp.envs.arithmetic import Arithmetic as Mine\n"
    )
    usual = {"grade.py": GRADE + files_of(page).get("grade.py", ""), "mine.py": mine, "calc.py": CALC}
    if "tickets.csv" in page.read_text():
        usual["grade.py"] = GRADE + files_of(ROOT / "docs/start/code.md")["grade.py"]
    for name, text in (files_of(page) | usual | {"server.py": SERVER}).items():
        write(name, text)


@pytest.fixture(scope="module")
def model(tmp_path_factory, offline, bubblewrap):
    folder = make_model(tmp_path_factory.mktemp("manual"), max_position_embeddings=8192)
    write(f"{folder}/chat_template.jinja", TEMPLATE + "{% if enable_thinking is false %} {% endif %}")  # as Qwen3's
    return folder


@pytest.fixture
def earlier_runs(model):
    def make(page):
        if "outputs/RUN" in page.read_text():
            assert run([*shrunk([], model, ""), "checkpoint.best=true", "output_dir=outputs/RUN"]) == 0
        if "outputs/an-eval" in page.read_text():
            assert run([*shrunk(["eval"], model, ""), "output_dir=outputs/an-eval"]) == 0

    return make


def shrunk(words, model, url):
    """With the tests' model and server in place of the reader's, and the overrides of `SMALL`."""
    command = words[0] if words and re.fullmatch(r"[a-z]+", words[0]) else "train"
    words = [re.sub(r"base_url=.*", f"base_url={url}", word.replace("=MODEL", f"={model}")) for word in words]
    if command not in SMALL:
        return words
    trained = re.search(r"model\.name=(outputs/RUN|warm|NAME)", " ".join(words))
    sizes = [size for size in SMALL[command].split() if "trainer=sft" not in words or "group_size" not in size]
    # Or the reward would never see a reply, as all are cut off.
    sizes += ["env.on_limit=score"] * (command != "slurm" and "sources" not in " ".join(words))
    teacher = [f"models.teacher.name={model}"] * ("experiment=distill" in words)
    return [*words, *sizes, *teacher, *[f"model.name={model}"] * (not trained)]


def verdict(body):
    """A judge must repeat the request's own marker."""
    marker = re.search(r"VERDICT-\w+", json.dumps(body))
    return f"{marker[0]}: YES" if marker else "7"


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=name_of)
def test_a_pages_commands_run(rlexp, model, earlier_runs, page, monkeypatch, request):
    if any("env=lean" in words for words in runnable(page)):
        request.getfixturevalue("lean_installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # an activated environment
    write_readers_data()
    write_readers_code(page)
    earlier_runs(page)
    with StandIn(verdict) as server:
        runs = {" ".join(words): rlexp(*shrunk(words, model, server.url)) for words in runnable(page)}
    failed = [f"rlexp {command}\n{done.err or done.out}" for command, done in runs.items() if done.status]
    assert not failed, "\n".join(failed)
