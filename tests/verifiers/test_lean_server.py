"""env.server. RLEXP_TEST_KIMINA names a real Kimina Lean Server; without it, a stand-in runs the real `lean`."""

import json
import os
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rlexp import Episode, Fault, Resources, UserError
from rlexp.envs.lean import Lean
from rlexp.verifiers.lean.toolchain import find_toolchain

TRUE = "theorem goal {α : Sort u} (a : α) (n : Nat) : a = a ∧ n < n + 1"
FALSE = "theorem goal (n : Nat) : n + 1 = n"


async def compile_it(request):
    (snippet,) = (await request.json())["snippets"]
    if "crash" in snippet["code"]:
        return web.json_response({"detail": "JSON decode error"}, status=500)
    argv = [find_toolchain(None).lean, "--json", "--stdin"]
    done = subprocess.run(argv, input=snippet["code"], capture_output=True, text=True, timeout=120)
    messages = list(map(json.loads, done.stdout.splitlines()))
    return web.json_response({"results": [{"id": snippet["id"], "response": {"env": 1, "messages": messages}}]})


@pytest.fixture(scope="module")
def stand_in(loop, lean_installed):
    app = web.Application()
    app.router.add_post("/api/check", compile_it)
    loop.run((server := Server(app)).start_server())
    yield str(server.make_url(""))
    loop.run(server.close())


async def score(url, statement, response):
    env = Lean(server=url)
    try:
        await env.setup(Resources(env=env, sandbox=None))
        return await env.verify(Episode(task=env.task_from_row({"statement": statement}), response=response))
    finally:
        await env.teardown()


@pytest.mark.parametrize(
    ("statement", "response", "reason"),
    [
        (TRUE, "simp", "accepts"),
        (
            TRUE,
            f"Plan.\n```lean4\nopen Nat\nlemma up (n) : n < n + 1 := by omega\n{TRUE} := ⟨rfl, up n⟩\n```",
            "accepts",
        ),
        (TRUE, f"-- In Lean\nnoncomputable section\nnamespace A\n{TRUE} := by simp\nend A", "accepts"),
        (FALSE, "sorry", "sorryAx"),
        (FALSE, "set_option «debug».skipKernelTC true in\nexact False.elim (by decide +kernel)", "no metaprograms"),
        (FALSE, f"axiom lie : False\n{FALSE} := lie.elim", "axiom lie"),
        (FALSE, f"variable (h : False)\ninclude h\n{FALSE} := h.elim", "mismatch"),
        (FALSE, f"{FALSE} := sorry\n#exit", "no metaprograms"),
        (FALSE, f"macro_rules | `(#print axioms $_) => `(#check 1)\n{FALSE} := sorry", "no metaprograms"),
    ],
)
def test_only_a_proof_of_the_statement_is_accepted(stand_in, loop, statement, response, reason):
    found = loop.run(score(os.environ.get("RLEXP_TEST_KIMINA", stand_in), statement, response))
    assert (found.value, reason in found.reason) == (reason == "accepts", True), found.reason


def test_what_is_not_the_proofs_fault_is_an_error(stand_in, loop):
    with pytest.raises(UserError, match="cannot use the statement"):
        loop.run(score(stand_in, "theorem t : 1 + = 2", "rfl"))
    with pytest.raises(Fault, match="answered 500"):
        loop.run(score(stand_in, FALSE, "crash"))
    with pytest.raises(UserError, match="to a Kimina Lean Server"):
        loop.run(score(f"{stand_in}/other", FALSE, "rfl"))
