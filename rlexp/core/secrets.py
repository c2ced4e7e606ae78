"""Keeps secrets out of text that rlexp did not write but must store or show."""

import os
import re

MARK = "[redacted]"
_NAME = r"(?:api_?key|access_?key|private_?key|secret|passw(?:or)?d|token(?![a-z]))"
_SHAPES = re.compile(
    r"\b(?:sk-|hf_|ghp_|gho_|github_pat_|xox[bp]-|AKIA|AIza|wandb_v1_)(?=[\w-]*[A-Z\d])[\w-]{16,}"
    r"|(?<=://)[^/\s:@]*:[^/\s]+(?=@)"
    r"|(?<=[?&])(?:api[-_]?)?key=[^&\s]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:\n-[^-]*)*"
)
_QUOTED = re.compile(rf"""({_NAME}\w{{0,40}}["']?\s*[:=]\s*["'])[^"'\s<>]{{8,}}""", re.IGNORECASE)
_BARE = re.compile(rf"({_NAME}\w{{0,40}}(?:=|: ))(?=[\w+/=-]*\d)[\w+/=-]{{12,}}$", re.IGNORECASE | re.MULTILINE)


def is_secret(key: str, value: str) -> bool:
    """Of a config option."""
    if key.endswith("api_key_env") and not (value in os.environ or re.fullmatch(r"auto|[A-Z][A-Z\d_]*", value)):
        return True  # the key itself, in the place of its variable
    if ".env_set." in key and _names_a_secret(key.rpartition(".")[2]):
        return bool(value)
    return (
        bool(value and re.search(r"(api_?key|password|secret|authorization)$", key, re.IGNORECASE))
        or redact(value) != value
    )


def _names_a_secret(variable: str) -> bool:
    return bool(re.search(rf"{_NAME}|_key$", variable, re.IGNORECASE))


def redact(text: str) -> str:
    """Hides the values of secret environment variables, and what looks like a key or a password."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _names_a_secret(name):
            text = text.replace(value, MARK)
    for pattern in (_QUOTED, _BARE):
        text = pattern.sub(rf"\1{MARK}", text)
    return _SHAPES.sub(MARK, text)
