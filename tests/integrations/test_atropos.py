"""The real atroposlib, in a virtual environment of its own."""

import os
import re
import signal
from pathlib import Path

import pytest
from helpers import assert_counts_add_up, command_of, descendants, lines, need, summary, write
from services import Running, buffer

from rlexp.core.models import Model
from rlexp.integrations.atropos.launcher import _portable_tokenizer
from rlexp.models.chat import ChatFormat

pytestmark = pytest.mark.outside

# It asks for one server, as many do, and half of its groups come from the default builder, without logprobs.
SCRIPT = """
import itertools
from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig
from atroposlib.utils.tokenize_for_trainer import tokenize_for_trainer

class Digits(BaseEnv):
    name = "digits"

    @classmethod
    def config_init(cls):
        return BaseEnvConfig(group_size=4, max_token_length=200), APIServerConfig(model_name="elsewhere")

    async def setup(self):
        self.numbers = itertools.count()

    async def get_next_item(self):
        return next(self.numbers)

    async def evaluate(self):
        pass

    async def collect_trajectory(self, item):
        messages = [{"role": "user", "content": f"Say {item}"}]
        reply = await self.server.chat_completion(messages=messages, max_tokens=8)
        messages.append({"role": "assistant", "content": (text := reply.choices[0].message.content)})
        return tokenize_for_trainer(self.tokenizer, messages) | {"scores": sum(map(str.isalnum, text))}, []

    async def collect_trajectories(self, item):
        if item % 2:
            return await super().collect_trajectories(item)
        async with self.server.managed_server(tokenizer=self.tokenizer) as managed:
            messages = [{"role": "user", "content": f"Say {item}"}]
            reply = await managed.chat_completion(messages=messages, n=4, max_tokens=8, temperature=0.8)
            nodes = managed.get_state()["nodes"]
        return {
            "tokens": [node.tokens for node in nodes],
            "masks": [node.masked_tokens for node in nodes],
            "inference_logprobs": [node.logprobs for node in nodes],
            "scores": [sum(map(str.isalnum, choice.message.content)) for choice in reply.choices],
        }, []

Digits.cli()
"""


@pytest.fixture
def atropos(offline):
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rlexp/atropos-tests/bin")
    need((cache / "atropos-sft-gen").exists(), "atroposlib is not installed: run `make atropos`")
    return cache


def job(tiny):
    return [f"model.name={tiny}", "env=atropos", "env.script=digits.py", "tracker=none", "output_dir=run"]


@pytest.mark.slow
def test_an_atropos_environment_trains_and_is_started_again_after_a_kill(atropos, tiny):
    write("digits.py", SCRIPT)
    with Running(*job(tiny), f"env.python={atropos}/python", "trainer.steps=50", "trainer.lr=1e-2") as run:
        run.until(lambda: "step  2/" in run.output)
        (script,) = [pid for pid in descendants(run.process.pid) if command_of(pid).startswith(str(atropos))]
        os.kill(script, signal.SIGKILL)
        run.finish(300)
    steps = lines("run/metrics.jsonl")
    received, plain, unknown = (
        sum(step[f"service/{key}"] for step in steps) for key in ("received", "no_logprobs", "version_from_arrival")
    )
    assert "is started again" in run.output and 0 < unknown <= plain < received
    assert steps[0]["logprob_gap/mean"] < 1e-4 and not any(step["service/refused"] for step in steps)
    assert steps[-1]["reward/mean"] > steps[0]["reward/mean"] + 1 and summary()["episodes"]["trained"] > 200
    assert not re.search("[0-9a-f]{24}", (log := Path("run/atropos/atropos.log").read_text())) and "[redacted]" in log
    assert_counts_add_up()


def test_atropos_sft_gen_pulls_from_our_environment(atropos, tiny):
    tokenizer = _portable_tokenizer(ChatFormat(Model(name=tiny)), Path("tokenizer").absolute())
    own = [f"model.name={tiny}", "reward=format", "reward.pattern=[0-9]", "env.on_limit=score", "trainer.group_size=2"]
    flags = ["--tokenizer", tokenizer, "--tasks-per-step", 4, "--num-seqs-to-save", 6]
    with (
        buffer() as api,
        Running("serve", "env", *own, f"serve.url={api.url}", name="env"),
        Running("sft.jsonl", "--api-url", api.url, *flags, program=[atropos / "atropos-sft-gen"], name="gen") as gen,
    ):
        gen.finish()
    rows = lines("sft.jsonl")
    assert len(rows) >= 6 and all(row["score"] == 1 and "<a>" in row["prefix"] for row in rows)


def test_a_script_that_cannot_start_ends_the_run_with_its_own_words(atropos, tiny, rlexp):
    write("digits.py", "import no_such_package")
    done = rlexp(*job(tiny), f"env.python={atropos}/python")
    assert done.status == 2 and "before it joined" in done.err and "no_such_package" in done.err


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_atroposlib_is_installed_on_first_use(rlexp, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write("digits.py", "import atroposlib; raise SystemExit('it is there')")
    assert "must be installed first" in rlexp(*job(tiny), "env.install=false").err
    done = rlexp(*job(tiny))
    assert "Installing atroposlib" in done.out and "it is there" in done.err
