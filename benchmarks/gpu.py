"""A training step on one GPU: rlexp against stock TRL, both with a colocated vLLM.

Qwen2.5-1.5B-Instruct, 8 tasks × 8 rollouts, up to 2,048 new tokens, at a learning rate of 0. rlexp derives its memory
settings. TRL imports vLLM, so --stock-python names an environment that has both. `python benchmarks/gpu.py`
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

TASKS, SIZE, WARM_UP = 8, 8, 1
CONTEXT_SLACK, VLLM_SHARE = 256, 0.3


def prompts() -> list[list[dict[str, str]]]:
    text = "List every prime from {} on, one a line, and say for each why it is prime. Do not stop early."
    return [[{"role": "user", "content": text.format(100 + 7 * number)}] for number in range(512)]


def reward(completions: list, **_: object) -> list[float]:
    """It varies in every group, so that rlexp can skip none."""
    return [float(place % 2) for place in range(len(completions))]


def stock(options: argparse.Namespace) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Timer(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    arguments = GRPOConfig(
        output_dir="stock", report_to="none", save_strategy="no", logging_steps=1, bf16=True, learning_rate=0,
        max_steps=WARM_UP + options.steps, num_generations=SIZE, max_completion_length=options.tokens,
        per_device_train_batch_size=options.rows, gradient_accumulation_steps=TASKS * SIZE // options.rows,
        use_vllm=True, vllm_mode="colocate", vllm_gpu_memory_utilization=VLLM_SHARE,
        vllm_max_model_length=options.tokens + CONTEXT_SLACK,
    )  # fmt: skip
    trainer = GRPOTrainer(
        options.model, reward, arguments, Dataset.from_dict({"prompt": prompts()}), callbacks=[Timer()]
    )
    trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history[WARM_UP:-1]]
    Path("stock.json").write_text(json.dumps([(ends[-1] - ends[WARM_UP - 1]) / options.steps, fmean(lengths)]))


def ours(options: argparse.Namespace, folder: Path) -> tuple[float, float]:
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts()))
    trainer = {"lr": 0, "steps": WARM_UP + options.steps, "tasks_per_step": TASKS, "group_size": SIZE}
    job = ["env=dataset", "env.path=tasks.jsonl", f"reward={Path(__file__).resolve()}:reward", "sampler=vllm"]
    job += [f"sampler.max_tokens={options.tokens}", "trainer.warm_start=0"]
    job += [f"trainer.{key}={value}" for key, value in trainer.items()]
    job += [f"model.name={options.model}", "eval.tasks=0", "output_dir=run", *options.overrides]
    subprocess.run([sys.executable, "-m", "rlexp", *job], check=True, cwd=folder)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").open()][WARM_UP:]
    return fmean(step["time/step"] for step in steps), fmean(step["tokens/mean"] for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen2.5-1.5B-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rows", type=int, default=4, help="rows in one of stock's passes")
    parser.add_argument("--stock-python", default=sys.executable)
    parser.add_argument("--as-stock", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help="for rlexp, such as sampler.python=PATH")
    options = parser.parse_args()
    if options.as_stock:
        return stock(options)
    env = {"CUDA_VISIBLE_DEVICES": "0"} | os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        results = {"rlexp": ours(options, Path(folder))}
        command = [options.stock_python, Path(__file__).resolve(), "--as-stock", *sys.argv[1:]]
        subprocess.run(command, check=True, cwd=folder, env=env)
        results["stock"] = json.loads(Path(folder, "stock.json").read_text())
    for name, (seconds, tokens) in results.items():
        print(f"{name}: {seconds:.1f} s a step, with {tokens:.0f} new tokens a reply")
    print(f"{results['stock'][0] / results['rlexp'][0]:.2f} times faster")


if __name__ == "__main__":
    main()
