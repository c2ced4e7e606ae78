"""All that one GPU can check with no network: the `gpu` tests, the memory estimate, and the update against stock TRL.

The models have random weights in Qwen2.5's shapes, and rlexp runs with the settings that it derives.
docs/tasks/gpus.md says how to take it to another machine. `python benchmarks/gpu_check.py [--tiny] [--cases …]`
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[1]
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# Those sizes, the vocabulary, and whether the head is tied.
SHAPES = {
    "1.5b": ((1536, 8960, 28, 12, 2), 151936, True),
    "7b": ((3584, 18944, 28, 28, 4), 152064, False),
    "tiny": ((64, 128, 2, 4, 2), 512, True),
}
# Each one's shape and LoRA rank.
CASES = {"1.5b": ("1.5b", 0), "1.5b-lora": ("1.5b", 16), "7b-lora": ("7b", 16)}
TASKS, GROUP, PROMPT_TOKENS, STEPS = 16, 8, 160, 3
# Replies have log-normal lengths.
MEDIAN_TOKENS, MOST_TOKENS = 500, 2048
# How far the estimate may be from the measured peak, and the first gradient's norm from stock's.
MEMORY_TOLERANCE, NORM_TOLERANCE = 0.15, 0.03
SECONDS = 600
GPU_TESTS = ("tests/gpu", "tests/training/test_ranks.py", "tests/models/test_vllm.py")


def make_weights(shape: str, folder: Path) -> None:
    sys.path.insert(0, str(ROOT / "tests/support"))
    import torch
    from helpers import make_model
    from transformers import AutoConfig, AutoModelForCausalLM

    make_model(folder)  # for its tokenizer
    sizes, vocabulary, tied = SHAPES[shape]
    options = {"vocab_size": vocabulary, "tie_word_embeddings": tied, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model("qwen2", **dict(zip(SIZES, sizes, strict=True)), **options)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def batch(step: int, tiny: bool) -> list[tuple[list[int], list[int], float]]:
    """Each episode's prompt, reply and advantage. Every step has new lengths, as in a real run."""
    rng = random.Random(step)
    episodes = []
    for _ in range(2 if tiny else TASKS):
        prompt = rng.choices(range(3, 500), k=PROMPT_TOKENS)
        for place in range(GROUP):
            length = min(MOST_TOKENS, 1 + int(MEDIAN_TOKENS * rng.lognormvariate(0, 0.6)))
            reply = rng.choices(range(3, 500), k=1 + length // 16 if tiny else length)
            episodes.append((prompt, reply, 1.0 if place % 2 else -1.0))
    return episodes


def rows_of(episodes: list) -> list:
    from rlexp.core.records import Row

    weight = 1 / sum(len(reply) for _, reply, _ in episodes)
    return [
        Row(
            ids=prompt + reply,
            positions=list(range(len(prompt), len(prompt) + len(reply))),
            weights=[weight] * len(reply),
            advantages=[advantage] * len(reply),
        )
        for prompt, reply, advantage in episodes
    ]


def now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


async def open_learner(model: str, overrides: list[str], stack: AsyncExitStack) -> tuple:
    """The plan that `rlexp` makes for these prompts, and its learner."""
    from rlexp.core.components import Clock
    from rlexp.models.chat import ChatFormat
    from rlexp.plan.overrides import load_settings
    from rlexp.plan.placement import place_parts
    from rlexp.plan.plan import make_plan, read_tasks
    from rlexp.rollout.opening import open_sources

    tasks = [{"prompt": f"{number:04} " * (PROMPT_TOKENS // 5), "answer": ""} for number in range(1000)]
    Path("tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    job = ["env=dataset", "env.path=tasks.jsonl", "reward=length", "sampler=local", f"model.name={model}"]
    settings = load_settings([*job, *overrides])
    cluster = await stack.enter_async_context(settings.runtime.open())
    opened = await open_sources(settings.specs, settings.shared(Clock()), stack)
    placement = place_parts(settings.backend, settings.sampler, cluster.gpus)
    plan = await make_plan(settings, placement, ChatFormat(settings.model), await read_tasks(settings, opened), opened)
    return plan, await plan.now.backend.open(plan.job, cluster)


async def ours(model: str, lora_rank: int, tiny: bool, overrides: list[str]) -> dict:
    import torch

    started = now()
    async with AsyncExitStack() as stack:
        plan, learner = await open_learner(model, [f"trainer.lora_rank={lora_rank}", *overrides], stack)
        result = {"start_seconds": now() - started, "steps": [], "norms": []}
        for step in range(STEPS):
            rows = rows_of(batch(step, tiny))
            started = now()
            result["norms"].append((await learner.step(rows))["grad_norm"])
            result["steps"].append(now() - started)
    trainer = plan.now.trainer
    result |= {"pack_tokens": trainer.pack_tokens, "checkpointing": trainer.gradient_checkpointing}
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        context = total - free - torch.cuda.memory_reserved()
        result["estimate_gb"] = plan.footprint.update / 1e9
        result["peak_gb"] = (torch.cuda.max_memory_allocated() + context) / 1e9
        result["reserved_gb"] = (torch.cuda.max_memory_reserved() + context) / 1e9
    return result


def stock(model: str, lora_rank: int, tiny: bool, options: dict) -> dict:
    """With its defaults, but for the given rows and, as in rlexp, frozen weights in bf16 and no Hub kernels."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from torch.nn.utils.rnn import pad_sequence
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    gpu = torch.cuda.is_available()
    starts = []
    ends = []

    class Given(GRPOTrainer):
        def _generate_and_score_completions(self, _):
            prompts, replies, advantages = zip(*batch(len(starts), tiny), strict=True)
            ids = pad_sequence([torch.tensor(reply) for reply in replies], batch_first=True)
            inputs = {
                "prompt_ids": torch.tensor(prompts),
                "prompt_mask": torch.ones(len(prompts), PROMPT_TOKENS, dtype=torch.long),
                "completion_ids": ids,
                "completion_mask": (ids > 0).long(),
                "advantages": torch.tensor(advantages),
                "num_items_in_batch": (ids > 0).sum(),
            }
            starts.append(now())
            return {name: tensor.to(self.accelerator.device) for name, tensor in inputs.items()}

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(now())

    rows = options.get("per_device_train_batch_size", 8)
    arguments = GRPOConfig(
        output_dir="stock",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        use_cpu=not gpu,
        bf16=gpu,
        max_steps=STEPS,
        num_generations=GROUP,
        gradient_accumulation_steps=len(batch(0, tiny)) // rows,
        model_init_kwargs={"dtype": torch.bfloat16 if lora_rank and gpu else torch.float32, "use_kernels": False},
        **options,
    )
    lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear") if lora_rank else None
    prompts = Dataset.from_dict({"prompt": ["unused"] * STEPS * TASKS})
    trainer = Given(model, lambda **_: None, arguments, prompts, callbacks=[Clock()], peft_config=lora)
    trainer.train()
    return {
        "steps": [end - start for start, end in zip(starts, ends, strict=True)],
        "norms": [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line],
    }


def in_child(folder: str, function: str, *arguments: object) -> dict:
    """A process each, so that it has the whole GPU and a peak of its own."""
    command = [sys.executable, __file__, "--child", json.dumps([function, *arguments])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=SECONDS)
    if done.returncode:
        raise SystemExit(f"{function} failed:\n{done.stderr[-4000:]}")
    return json.loads(Path(folder, "result.json").read_text())


def child(function: str, *arguments: object) -> None:
    work = {"make_weights": make_weights, "ours": lambda *own: asyncio.run(ours(*own)), "stock": stock}[function]
    Path("result.json").write_text(json.dumps(work(*arguments)))


def compare(case: str, folder: str, options: argparse.Namespace) -> list[str]:
    """Prints the case's figures, and returns what is wrong with them."""
    shape, lora_rank = CASES[case]
    shape = "tiny" if options.tiny else shape
    model = str(Path(folder, shape))
    if not Path(model).exists():
        in_child(folder, "make_weights", shape, model)
    own = in_child(folder, "ours", model, lora_rank, options.tiny, options.overrides)
    theirs = in_child(folder, "stock", model, lora_rank, options.tiny, options.stock)
    seconds, stock_seconds = (fmean(one["steps"][1:]) for one in (own, theirs))
    print(
        f"{case}: rlexp {seconds:.2f} s an update, stock {stock_seconds:.2f} s, {stock_seconds / seconds:.2f} times "
        f"faster. Packs of {own['pack_tokens']}, checkpointing {own['checkpointing']}, "
        f"{own['start_seconds']:.0f} s to start, first update {own['steps'][0]:.2f} s.\n"
        f"  The first gradient's norm is {own['norms'][0]:.4f}, and stock's {theirs['norms'][0]:.4f}.",
        flush=True,
    )
    problems = []
    if not lora_rank and abs(own["norms"][0] / theirs["norms"][0] - 1) > NORM_TOLERANCE:  # adapters start at random
        problems.append(f"{case}: the gradient is not stock's")
    if "peak_gb" in own:
        print("  Estimate {estimate_gb:.1f} GB, peak {peak_gb:.1f} GB, reserved {reserved_gb:.1f} GB.".format(**own))
        if abs(own["estimate_gb"] / own["peak_gb"] - 1) > MEMORY_TOLERANCE and not options.tiny:
            problems.append(f"{case}: the memory estimate is off")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the check itself on any machine")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--stock", type=json.loads, default={}, help="options of GRPOConfig, as JSON")
    parser.add_argument("--overrides", nargs="*", default=[], help="for rlexp")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(*options.child)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    problems = []
    tests = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "--numprocesses=8", "-m", "gpu", *GPU_TESTS]
    if not options.no_tests and subprocess.run(tests, cwd=ROOT, timeout=SECONDS).returncode:
        problems.append("the gpu tests failed")
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            problems += compare(case, folder, options)
    raise SystemExit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
