"""Headless Firefox over WebDriver BiDi, as Playwright drives only its own build, which no distribution has."""

import json
import shutil
import subprocess
from contextlib import contextmanager

from helpers import need, wait_for
from websockets.sync.client import connect

# No name resolves, and all but loopback goes to a proxy that is not there.
OFFLINE = {"dns.disabled": True, "proxy.type": 1, "proxy.socks": "127.0.0.1", "proxy.socks_port": 1}


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._ask("session.new", capabilities={})
        self._tab = self._ask("browsingContext.create", type="tab")["context"]
        self._ask("browsingContext.setViewport", context=self._tab, viewport={"width": 1440, "height": 1400})

    def _ask(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self._socket.recv(timeout=60))
        assert reply["type"] == "success", reply
        return reply["result"]

    def open(self, url):
        self._ask("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, code):
        asked = {"expression": f"JSON.stringify({code} ?? null)", "target": {"context": self._tab}}
        return json.loads(self._ask("script.evaluate", **asked, awaitPromise=False)["result"]["value"])

    def shows(self, selector, *texts):
        code = f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)"
        wait_for(lambda: self.evaluate(code) == list(texts))

    def click(self, selector):
        box = self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect()")
        move = {"type": "pointerMove", "x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
        self._act("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def type(self, text):
        self._act("key", [{"type": kind, "value": letter} for letter in text for kind in ("keyDown", "keyUp")])

    def _act(self, device, actions):
        self._ask(
            "input.performActions", context=self._tab, actions=[{"type": device, "id": device, "actions": actions}]
        )


@contextmanager
def firefox(profile):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    need(program, "Firefox is not installed")
    profile.mkdir()
    prefs = (f'user_pref("network.{name}", {json.dumps(value)});\n' for name, value in OFFLINE.items())
    (profile / "user.js").write_text("".join(prefs))
    address = profile / "WebDriverBiDiServer.json"
    command = [program, "--headless", "--no-remote", "--profile", profile.absolute(), "--remote-debugging-port", "0"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: address.exists() and address.read_text().strip().endswith("}"), of=process)
            with connect(f"ws://127.0.0.1:{json.loads(address.read_text())['ws_port']}/session", proxy=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
