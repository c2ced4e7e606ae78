"""Word games ask NLTK to download its data whenever they start, which fails or hangs without a network."""

import importlib
import importlib.util
from contextlib import suppress
from typing import Any

INSTALLED = {"words": "corpora/words", "averaged_perceptron_tagger_eng": "taggers/averaged_perceptron_tagger_eng"}


def download_only_what_is_missing() -> None:
    if not importlib.util.find_spec("nltk"):
        return
    nltk: Any = importlib.import_module("nltk")
    download = nltk.download

    def unless_present(info_or_id: Any = None, *args: Any, **options: Any) -> bool:
        with suppress(LookupError):
            for name in info_or_id if isinstance(info_or_id, list) else [info_or_id]:
                nltk.data.find(INSTALLED[name])
            return True
        return download(info_or_id, *args, **options)

    nltk.download = unless_present


def is_missing(error: BaseException) -> bool:
    return isinstance(error, LookupError) and any(f"nltk.download('{name}')" in str(error) for name in INSTALLED)
