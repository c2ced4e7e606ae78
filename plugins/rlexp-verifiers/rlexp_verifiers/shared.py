"""What both the driver and a worker import, so it needs no library."""

import hashlib
import json
from typing import Any

# Of the server's methods. A worker that starts after an update may not have those that the driver calls.
VERSION = 3
# The key that the library finds, unless the user passes their own. Without one it would read ~/.prime/config.json.
NO_KEY = "unused"
Json = dict[str, Any]


def encode(value: Any) -> bytes:
    return json.dumps(value, default=_stand_in, skipkeys=True).encode() + b"\n"


def plain(value: Any) -> Any:
    """With the library's objects as JSON values."""
    return json.loads(encode(value))


def digest(value: Any) -> str:
    return hashlib.sha256(encode({"": value})).hexdigest()[:16]


def _stand_in(value: Any) -> Any:
    """Never a `repr` that holds an address, which would differ between processes."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):  # a picture
        return hashlib.sha256(value.tobytes()).hexdigest()
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text
