"""Packs benchmarks/gpu_check.py for a machine with a GPU and no network. `make gpu-pack`

That machine must have torch with CUDA, and what usually comes with transformers: NumPy, SciPy, pandas, pyarrow,
tokenizers, safetensors, aiohttp, rich and pytest with its timeout and xdist plugins.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each goes in the version that is installed here.
CARRIED = (
    "accelerate", "annotated-types", "antlr4-python3-runtime", "datasets", "dill", "httpcore2", "httpx2",
    "huggingface-hub", "hydra-core", "multiprocess", "omegaconf", "peft", "pydantic", "tenacity", "tomlkit",
    "transformers", "trl", "truststore", "typing-extensions", "typing-inspection",
)  # fmt: skip
# These go in the build for that machine.
COMPILED = ("kernels", "pydantic-core")
RUN = """#!/bin/sh
set -e
cd "$(dirname "$0")"
[ -d site ] || python3 -m pip install --quiet --no-index --no-deps --no-compile --target site wheels/*
PYTHONPATH="$PWD/site" exec python3 -u benchmarks/gpu_check.py "$@"
"""


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True, timeout=1200)


def pinned(names: tuple[str, ...]) -> list[str]:
    return [f"{name}=={version(name)}" for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--platform", default="manylinux2014_x86_64")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "gpu-check")
        wheels = folder / "wheels"
        pip("wheel", "--no-deps", "--wheel-dir", wheels, ROOT, *pinned(CARRIED))
        target = ("--only-binary=:all:", "--python-version", options.python, "--platform", options.platform)
        pip("download", "--no-deps", "--dest", wheels, *target, *pinned(COMPILED))
        for name in ("benchmarks", "tests"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, folder)
        (folder / "run").write_text(RUN)
        archive = Path(shutil.make_archive(str(ROOT / "dist/gpu-check"), "tar", scratch, folder.name))
    print(f"{archive} has {archive.stat().st_size / 1e6:.0f} MB. There, run: tar xf {archive.name} && sh gpu-check/run")


if __name__ == "__main__":
    main()
