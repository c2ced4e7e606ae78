"""The manual's commands, links and reference agree with the product."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import ROOT, write
from manual import PAGES, commands_of, files_of, name_of

from rlexp.cli.main import COMMANDS, _parser
from rlexp.launch.slurm.job import SlurmOptions
from rlexp.launch.sweep import search
from rlexp.launch.sweep.request import Request
from rlexp.plan.overrides import load_settings, own_options

# The commands that take a run's config, and as whose.
CONFIGS = {name: name for name in ("train", "eval", "rollout", "datagen", "score", "check")}
CONFIGS |= {"slurm": "train", "preflight": "train"}


def commands():
    for page in PAGES:
        for words in commands_of(page):
            needs_plugin = "plugins/" in name_of(page) or re.search("=(hub|tinker)", " ".join(words))
            marks = [pytest.mark.outside] if needs_plugin else []
            yield pytest.param(words, id=f"{name_of(page)}: {' '.join(words)[:60]}", marks=marks)


def stand_ins(words):
    """For the reader's own code and prompts."""
    for file in re.findall(r"prompt_file=(\S+)", " ".join(words)):
        write(file, "{text}")
    for key, file, name in re.findall(r"([\w.]+)[=:]([\w/]+\.py):(\w+)", " ".join(words)):
        base = {"env": "Environment", "reward": "Reward", "agent": "Agent"}.get(key.rpartition(".")[2], "Reward")
        own = f"class {name}(rlexp.{base}): ..." if name[0].isupper() else f"def {name}(**given): ..."
        write(file, f"{Path(file).read_text() if Path(file).exists() else 'import rlexp'}\n{own}")


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_is_valid(rlexp, words):
    arguments = _parser().parse_intermixed_args(words)
    command = arguments.words.pop(0) if arguments.words and "=" not in arguments.words[0] else "train"
    assert command in COMMANDS
    if command in ("list", "show", "docs") or arguments.info or arguments.cfg == "hydra":
        assert rlexp(*words).status == 0
    # The others need what the reader made before: a run, a plugin or config files.
    if (
        command not in CONFIGS
        or arguments.config_dir
        or arguments.config_path
        or re.search("resume=|fork=|cluster=ours|env=(mine|doubling)\\b(?!\\.)", " ".join(words))
    ):
        return
    stand_ins(words)
    overrides = own_options(SlurmOptions, arguments.words)[1]
    overrides = [word for word in overrides if word != "fetch=true"]
    request = Request.of(overrides, [], arguments.multirun)
    if request.sweeper != "basic":
        assert search.begin(command, request)[0].jobs
        return
    for job in request.grid()[:2] if arguments.multirun else [overrides]:
        load_settings(job, [], CONFIGS[command])


@pytest.mark.parametrize("seed", range(3))
def test_the_multi_turn_example_passes_its_check(rlexp, seed):
    write("guess.py", files_of(ROOT / "docs/tasks/multi-turn.md")["guess.py"])
    done = rlexp("check", "env=guess.py:Guess", f"seed={seed}")
    assert done.status == 0, done.out + done.err


def anchors(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "THIRD_PARTY_NOTICES.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {file}#{anchor}")
    assert broken == []


def test_the_reference_is_that_of_the_schemas():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert page == (ROOT / "docs/reference/keys.md").read_text(), "Run: python docs/reference.py"
