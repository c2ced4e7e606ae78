"""Tiny random models, a scripted sampler, and what decides whether a test can run."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path

import pytest

from rlexp.core.components import Clock
from rlexp.core.models import Completion, Model
from rlexp.core.waiting import gather
from rlexp.jobs.gateway import open_gateway
from rlexp.models.chat import ChatFormat
from rlexp.plan.overrides import load_settings
from rlexp.rollout.opening import make_runners, open_sources
from rlexp.rollout.token_policy import TokenPolicies
from rlexp.runtime.local import LocalCluster
from rlexp.training.backend import Job
from rlexp.training.trainer import Trainer
from rlexp.training.trl_backend import Trl

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared/data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RLEXP = [sys.executable, "-P", "-m", "rlexp"]
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("RLEXP_NO_SKIPS") else pytest.skip)(reason)


def data(name):
    need((DATA / name).exists(), f"../shared/data/{name} is missing")
    return DATA / name


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().split("\n") if line]


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def tensors_of(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_counts_add_up(run="run"):
    episodes = [line for file in Path(run, "episodes").iterdir() for line in lines(file)]
    assert summary(run)["episodes"] == Counter(line["fate"] for line in episodes)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text).lstrip("\n"))
    return Path(name)


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def make_model(folder, kind="llama", **options):
    """A byte-level tokenizer with one merge, so that `ab` has two spellings, and a random model for it."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    words = ["<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    usual = {"num_key_value_heads": 2, "max_position_embeddings": 1024, "tie_word_embeddings": True}
    config = AutoConfig.for_model(kind, **SIZES | ids | usual | {"initializer_range": 0.1} | options)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def make_learner(model, temperature=1.0, precision="fp32", backend=None, **trainer):
    job = Job(model=Model(name=model), trainer=Trainer(**trainer), temperature=temperature, seed=0)
    return asyncio.run(Trl(precision=precision, keep_freed_memory=False, **backend or {}).open(job, LocalCluster()))


class Scripted:
    """A sampler that replies with the given lists of ids, in turn."""

    def __init__(self, *replies):
        self.replies, self.requests = replies, []

    async def sample(self, request):
        ids = list(self.replies[len(self.requests) % len(self.replies)])[: request.max_tokens]
        self.requests.append(request)
        finish = "stop" if ids[-1] in request.stop_ids else "length"
        return Completion(ids=ids, logprobs=[-1.0] * len(ids), versions=[0] * len(ids), finish=finish)


class Writer:
    """A sampler whose reply is `write(prompt)`. It keeps each request, with the ids that it answered."""

    def __init__(self, model, write):
        self.chat, self.write, self.sampled = ChatFormat(Model(name=model)), write, []

    async def sample(self, request):
        text = self.write(self.chat.decode(request.prompt_ids))
        text = await text if asyncio.iscoroutine(text) else text
        whole = [*(self.chat.encode(text) if isinstance(text, str) else text), max(request.stop_ids)]
        stops = (n for n in range(1, len(whole)) if request.stop_texts and request.stop_texts.reached(whole[:n]))
        whole = whole[: next(stops, None)]
        ids = whole[: request.max_tokens]
        self.sampled.append((request, ids))
        finish = "stop" if ids == whole else "length"
        return Completion(ids=ids, logprobs=[-1.0] * len(ids), versions=[0] * len(ids), finish=finish)


async def open_all(settings, stack):
    return await open_sources(settings.specs, settings.shared(Clock()), stack)


async def open_runner(settings, sampler, chat, stack):
    opened = await open_all(settings, stack)
    gateway = open_gateway(settings.run.gateway, stack)
    policies = TokenPolicies(sampler, chat, settings.sampler, settings.trainer.roles, gateway)
    return make_runners(settings.specs, opened, policies)[settings.name, "train"]


def play(overrides, write, tasks=1, size=1, context=None):
    """Groups of a config's first training tasks, with a scripted model. `write` may be a `Writer`."""
    settings = load_settings(["sampler.max_tokens=4096", *map(str, overrides)])
    sampler = write if isinstance(write, Writer) else Writer(settings.model.name, write)
    chat = ChatFormat(settings.model)
    chat.context = context

    async def groups():
        async with AsyncExitStack() as stack:
            runner = await open_runner(settings, sampler, chat, stack)
            drawn = enumerate(islice(settings.env.tasks("train"), tasks))
            return await gather(runner.run(task, "train", draw, size, 0) for draw, task in drawn)

    return asyncio.run(groups())


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def install_plugin(site, package, source, entry_points, conf=None):
    """Lays a package out as pip would. `entry_points` maps a group to {name: class}."""
    (site / package).mkdir(parents=True)
    (site / package / "__init__.py").write_text(source)
    for name, text in (conf or {}).items():
        (site / package / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (site / package / "conf" / name).write_text(text)
    info = site / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    sections = [
        f"[{group}]\n" + "".join(f"{name} = {package}:{target}\n" for name, target in entries.items())
        for group, entries in entry_points.items()
    ]
    (info / "entry_points.txt").write_text("\n".join(sections))


def wait_for(condition, seconds=120, of=None):
    """`of` is the process that is to bring it about."""
    end = time.monotonic() + seconds
    while not condition():
        assert not of or of.poll() is None, "the process has ended"
        assert time.monotonic() < end, "waited too long"
        time.sleep(0.02)


def descendants(pid):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    pairs = [tuple(map(int, line.split())) for line in listing.splitlines()]
    found = [pid]
    for parent in found:
        found += [child for child, its_parent in pairs if its_parent == parent]
    return found[1:]


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def command_of(pid):
    return subprocess.run(["ps", "-ww", "-o", "args=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
