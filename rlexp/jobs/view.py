"""Serves a run's report on this machine, with all its episodes, while the run goes on or after."""

import json
import os
import re
import sys
import threading
import time
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

import psutil
from pydantic import Field

from rlexp.config.build import validate
from rlexp.core.errors import UserError
from rlexp.core.options import Options
from rlexp.runs.folder import CONTROL, WARM_FOLDER, read_config
from rlexp.runs.report import header, logs, overview, report_page
from rlexp.runs.report.shown import shown
from rlexp.serving.peers import is_own_user

# Any port, as a tunnel may have another. A site that points its own name at this machine still sends that name.
LOCAL = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
MOST_QUESTION = 1 << 20
BRIEF = 4000
FULL = 1_000_000
START_SECONDS = 3600
# The arguments of a command that writes a run.
RUNS = r"$|-|\S+=|(train|eval|rollout|datagen)\b"


class View(Options):
    run: str | None = Field(None, min_length=1)
    """A run's folder. By default, the one in outputs/ that was written to last."""
    port: int = Field(0, ge=0, le=65535)
    """By default, a free one."""
    open: bool = True
    """Whether to start a browser."""


class Viewer(ThreadingTCPServer):
    """It keeps nothing: each page says how far it has read."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64  # a connection that finds the queue full waits a second

    def __init__(self, run: Path, port: int = 0) -> None:
        self.run = run
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UserError(
                f"Cannot listen on port={port}: {error.strerror}. Choose another, or leave it out."
            ) from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"

    def overview(self, seen: float | None = None) -> dict[str, Any]:
        version = header.last_written(self.run)
        parts = {} if seen == version else overview.parts(self.run)
        return {"version": version, "parts": parts | {"status": header.status(self.run)}}

    def scan(self, cursors: dict[str, list[int]], search: str) -> dict[str, Any]:
        found = {}
        for name, file in logs.episode_logs(self.run).items():
            cursor = logs.Cursor(*cursors[name]) if name in cursors else None
            with suppress(FileNotFoundError):  # a resume may remove it
                found[name] = logs.advance(file, cursor, search)._asdict()
        return found

    def read(self, log: str, offsets: list[int], brief: bool = False) -> dict[int, logs.Record]:
        file = logs.episode_logs(self.run).get(log)
        records = logs.read_at(file, offsets) if file else iter(())
        if brief:
            return dict(shown(((offset, {"prompt": record.get("prompt")}) for offset, record in records), BRIEF))
        return dict(shown(records, FULL))


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    timeout = 60

    def do_GET(self) -> None:
        if not self._refused(["/"]):
            self._send(200, report_page(self.server.run), "text/html")

    def do_POST(self) -> None:
        if self._refused(["/overview", "/scan", "/read"]):
            return
        if self.headers.get("X-Run") not in (None, header.identity(self.server.run)):
            return self._send(409, "This port now serves another run.")
        try:
            length = min(max(int(self.headers.get("Content-Length", 0)), 0), MOST_QUESTION)
            answer = getattr(self.server, self.path[1:])(**json.loads(self.rfile.read(length)))
        except (ValueError, TypeError, AttributeError, OSError) as error:
            return self._send(400, f"Cannot answer that: {error}")
        self._send(200, json.dumps(answer), "application/json")

    def _refused(self, paths: list[str]) -> bool:
        host = self.headers.get("Host", "")
        if not is_own_user(self.connection):
            self._send(403, "rlexp view answers only the user who started it.")
        elif not LOCAL.fullmatch(host) or self.headers.get("Origin", f"http://{host}") != f"http://{host}":
            self._send(403, f"rlexp view answers only its own page. Open {self.server.url}")
        elif self.path not in paths:
            self._send(404, f"There is no such page. Open {self.server.url}")
        else:
            return False
        return True

    def _send(self, status: int, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Frame-Options", "DENY")
        with suppress(ConnectionError):  # the tab was closed
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def view(words: Sequence[str]) -> None:
    options = _options(words)
    _wait_while_starting(options.run)
    run = find_run(options.run)
    with Viewer(run, options.port) as viewer, suppress(KeyboardInterrupt):
        print(f"Showing {run} at {viewer.url}  (Ctrl-C stops)", flush=True)
        if options.open and _has_screen():
            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        viewer.serve_forever()


def _wait_while_starting(named: str | None) -> None:
    """A run has no folder until its model has loaded."""
    if (named and Path(os.path.expanduser(named), "config.yaml").exists()) or not _is_starting(named):
        return
    print("Waiting for the run that is starting here…", flush=True)
    end = time.monotonic() + START_SECONDS
    while _is_starting(named) and time.monotonic() < end:
        time.sleep(0.5)


def _is_starting(named: str | None) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            start = next((place for place, word in enumerate(words[:4], 1) if Path(word).name == "rlexp"), None)
            if start is None or not re.match(RUNS, " ".join(words[start:])) or process.pid == os.getpid():
                continue
            if process.cwd() == os.getcwd() or (named and named in " ".join(words)):
                held = [Path(file.path).parent for file in process.open_files() if file.path.endswith("/.lock")]
                if not any((folder / name).exists() for folder in held for name in ("config.yaml", "sweep.json")):
                    return True
    return False


def find_run(named: str | None) -> Path:
    if named is None:
        runs = [file.parent for depth in ("*", "*/*") for file in Path("outputs").glob(f"{depth}/summary.json")]
        runs = [
            run for run in runs if not (run.name in (WARM_FOLDER, CONTROL) and (run.parent / "summary.json").exists())
        ]  # its run's page shows it
        if not runs:
            raise UserError("There is no run in outputs/. Add the folder of one to the command.")
        return max(runs, key=header.last_written)
    run = Path(os.path.expanduser(named))
    if not run.exists():
        raise UserError(f"{run} does not exist. Name the folder of a run.")
    run = run.parent if run.is_file() else run
    if (run / "sweep.json").exists():
        raise UserError(f"{run} is a sweep. Run `rlexp compare {run}`, or view one job: `rlexp view {run / '0'}`.")
    read_config(run)
    return run


def _options(words: Sequence[str]) -> View:
    named = {"run": words[0]} if words and ("=" not in words[0] or os.path.isdir(words[0])) else {}
    if bare := [word for word in words[len(named) :] if "=" not in word]:
        raise UserError(f"Cannot read the argument {bare[0]!r}. Name one run first, then KEY=VALUE, as in port=8000.")
    return validate(View, named | dict(word.split("=", 1) for word in words[len(named) :]), "")


def _has_screen() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
