"""`sampler=openai`, and the entries of `models`."""

import os
from typing import Any, ClassVar
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rlexp.core.options import Options
from rlexp.models.settings import SamplerSettings

USUAL_KEY = "OPENAI_API_KEY"
USUAL_URL = "https://api.openai.com/v1"


class Connection(Options):
    base_url: str = Field(examples=["http://127.0.0.1:8000/v1"])
    """The address before /chat/completions. With no path, /v1 is added."""
    api_key_env: str | None = "auto"
    """The environment variable that holds the key. `auto` sends OPENAI_API_KEY to OpenAI and to OPENAI_BASE_URL, and
    no key elsewhere. With null, none is sent."""
    concurrency: PositiveInt = 16
    """Requests at once."""
    retries: NonNegativeInt = 5
    """After a 429, a 5xx, a timeout or a broken reply. Past them the episode is an error."""
    max_wait: PositiveFloat = 300
    """The longest wait between tries, in seconds. A longer Retry-After ends the run."""
    timeout: PositiveFloat = 600
    """Seconds for one request."""
    input_price: NonNegativeFloat | None = None
    """Of a million prompt tokens, for the cost total."""
    output_price: NonNegativeFloat | None = None
    """Of a million reply tokens."""
    extra_body: dict[str, Any] = {}
    """Further fields of each request, as in {min_p: 0.05}. A null removes one, as in {temperature: null}."""

    @property
    def key_variable(self) -> str | None:
        if self.api_key_env != "auto":
            return self.api_key_env
        trusted = [urlsplit(url)[:2] for url in (USUAL_URL, os.environ.get("OPENAI_BASE_URL", ""))]
        return USUAL_KEY if urlsplit(self.base_url)[:2] in trusted else None

    @field_validator("base_url")
    @classmethod
    def _is_an_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be a URL such as http://127.0.0.1:8000/v1")
        return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()

    @field_validator("extra_body")
    @classmethod
    def _keeps_the_shape(cls, body: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(body.keys() & {"messages", "model", "n", "stream"}):
            raise ValueError(f"rlexp sets {taken[0]} itself. Leave it out")
        if own := [name for name in ("max_tokens", "temperature", "stop") if body.get(name) is not None]:
            raise ValueError(f"{own[0]} is an option of its own. Set it beside extra_body")
        return body


class Served(Connection):
    """Another model that a run uses, such as a judge."""

    name: str = Field(min_length=1, examples=["MODEL"])
    """As its server knows it."""
    max_tokens: PositiveInt = 4096
    """New tokens a call, unless its caller asks otherwise."""
    temperature: NonNegativeFloat = 0
    tokenizer: str | None = None
    """For a teacher: the hub id or folder of its tokenizer and config. By default, `name`."""


class OpenAI(Connection, SamplerSettings):
    """Any OpenAI-compatible endpoint, for eval, rollout and datagen. model.name is the name that it serves."""

    base_url: str = Field(default_factory=lambda: os.environ.get("OPENAI_BASE_URL") or USUAL_URL)
    """The address before /chat/completions. By default OPENAI_BASE_URL, or OpenAI's own."""

    gives_ids: ClassVar[bool] = False

    @property
    def capacity(self) -> int:
        return self.concurrency

    def served(self, name: str) -> Served:
        return Served(name=name, **self.model_dump(include=set(Served.model_fields)))
