"""NLTK's word list and English tagger, which TextArena's word games read."""

import json
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rlexp.core.errors import Fault
from rlexp.runtime import programs

DOWNLOAD_SECONDS = 300
WORDS = Path("corpora/words")
TAGGER = Path("taggers/averaged_perceptron_tagger_eng")
# In the order of the older tagger's pickle.
PARTS = [TAGGER / f"{TAGGER.name}.{part}.json" for part in ("weights", "tagdict", "classes")]
# Installs into a prefix, with these arguments and variables.
Conda = Callable[[Path, list[str], dict[str, str]], None]


def fill(folder: Path, conda: Conda) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # NLTK takes a half-unpacked package for a whole one
    folder.mkdir(0o755, parents=True)  # NLTK refuses what a group may write, which a umask of 002 allows
    command = [sys.executable, "-P", "-m", "nltk.downloader", "--exit-on-error", "--dir", str(folder)]
    with suppress(programs.ProgramFailed):  # its status is 0 after a failed download too
        programs.run([*command, WORDS.name, TAGGER.name], DOWNLOAD_SECONDS)
        if all((folder / file).exists() for file in (WORDS / "en", *PARTS)):
            return _make_private(folder)
    print("NLTK's own download failed. Using conda-forge, which needs 4 GB of disk for some minutes…", flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prefix = Path(scratch, "prefix")
        # With a package cache of its own, as all but 10 MB of its gigabytes are of no use.
        conda(prefix, ["--no-deps", "nltk_data"], os.environ | {"CONDA_PKGS_DIRS": f"{scratch}/packages"})
        _convert(prefix, folder)
    _make_private(folder)


def _make_private(folder: Path) -> None:
    for path in folder.rglob("*"):
        path.chmod(path.stat().st_mode & 0o755)


def _convert(prefix: Path, folder: Path) -> None:
    words = next(prefix.rglob(str(WORDS)), None)
    tagger = next(prefix.rglob("averaged_perceptron_tagger.pickle"), None)
    if not (words and tagger):
        raise Fault("conda-forge's nltk_data lacks the word list or the tagger. Try again where NLTK can download.")
    shutil.copytree(words, folder / WORDS, dirs_exist_ok=True)
    (folder / TAGGER).mkdir(parents=True, exist_ok=True)
    for file, part in zip(PARTS, pickle.loads(tagger.read_bytes()), strict=True):
        (folder / file).write_text(json.dumps(part, default=sorted))
