"""Checks proofs through a Kimina Lean Server, which compiles one file and returns Lean's messages.

No judge stands apart from the response there. So a response that could run code, or change how later text is read,
is refused unread.
"""

import asyncio
import json
import math
import os
import re
import secrets
from typing import Any

from rlexp.core.errors import Fault, UserError, shorten
from rlexp.core.waiting import off_the_clock
from rlexp.runtime.http import HttpClient, Transient, with_retries
from rlexp.verifiers.lean.source import Attempt, Refused, Theorem, blanked

KEY = "LEAN_SERVER_API_KEY"
SECONDS = 120
# The server waits up to a minute for a free process, and then gives the imports a time limit of their own.
QUEUE_SECONDS = 90
RETRIES = 4
AXIOMS = {"propext", "Classical.choice", "Quot.sound"}
_METAPROGRAM = re.compile(
    r"#(?!print|check\b)[a-z]{3}|run_|simproc|initialize|unsafe|implemented_by|extern|csimp|parser|_fn\b|«"
    r"|set_option(?!\s+(?:max\w+|\w*[aA]utoImplicit|(?:synthInstance|pp|linter|exponentiation)\.[\w.]+)\s)"
    r"|elab|macro|syntax|notation|\b(?:infix[lr]?|prefix|postfix|IO|Lean)\b|(?:@\[|attribute)[^]]{0,200}(?:tactic|init)"
)
_SCOPE = re.compile(r"^(?:noncomputable )?(section|namespace|mutual|end)\b[ \t]*([\w.]*)", re.MULTILINE)


def _left_open(source: str) -> list[str]:
    scopes: list[str] = []
    for kind, name in _SCOPE.findall(source):
        scopes = scopes[:-1] if kind == "end" else [*scopes, name]
    return scopes


class KiminaChecker:
    def __init__(self, url: str, workers: int, seconds: float | None) -> None:
        self._url = url
        self._client = HttpClient(url, os.environ.get(KEY), "Check env.server.")
        self._seconds = math.ceil(seconds or SECONDS)
        self._turns = asyncio.Semaphore(workers)
        self._compiling: set[Theorem] = set()

    async def open(self) -> None:
        await self.check_statement(Theorem("t", "theorem t : True"))

    async def close(self) -> None:
        await self._client.close()

    async def check_statement(self, theorem: Theorem) -> None:
        if theorem not in self._compiling:
            try:
                await self._compile(theorem, f"{theorem.statement} := sorry")
            except Refused as error:
                raise UserError(
                    f"Lean cannot use the statement or header of {theorem.name}. Mend it: {error}"
                ) from None
            self._compiling.add(theorem)

    async def check(self, theorem: Theorem, attempt: Attempt) -> None:
        await self.check_statement(theorem)
        sources = list(map(blanked, attempt.sources))  # what is scanned is what is sent
        if found := _METAPROGRAM.search("\n".join(sources).replace(blanked(theorem.statement), " ")):
            raise Refused(f"it has `{shorten(found[0])}`, and env.server takes no metaprograms or notation")
        refusals = []
        for source in sources:
            try:
                return await self._prove(theorem, source, attempt.name)
            except Refused as refusal:
                refusals.append(refusal)
        raise refusals[0]

    async def _prove(self, theorem: Theorem, source: str, name: str) -> None:
        """The statement comes first, under a name that the response cannot guess. A section ends its variables."""
        own = f"rlexp_{secrets.token_hex(8)}"
        renamed = rf"\b(theorem|lemma)\s+{re.escape(theorem.name)}"
        lines = [
            re.sub(renamed, f"theorem {own}", theorem.statement, count=1) + " := sorry",
            f"section {own}\n{source}",
            *(f"end {scope}" for scope in reversed([own, *_left_open(source)])),
            *(f"open {name}" for kind, name in _SCOPE.findall(source) if kind == "namespace"),
            f"theorem {own}_proved : type_of% @{own} := @{name}",
            f"#print axioms {own}_proved",
        ]
        messages = await self._compile(theorem, "\n\n".join(lines))
        verdict = rf"{own}_proved' (?:does not depend on any axioms|depends on axioms: \[(.*)\])"
        if not (found := re.search(verdict, messages[-1] if messages else "", re.DOTALL)):
            raise Refused("Lean did not reach the end of the file")
        if others := set(re.findall(r"[^\s,]+", found[1] or "")) - AXIOMS:
            raise Refused(f"it depends on the axiom {min(others)}")

    async def _compile(self, theorem: Theorem, code: str) -> list[str]:
        # With no import, the server would run every later file after this one.
        imports = theorem.module.imports or "import Init\n"
        snippet = {"id": secrets.token_hex(8), "code": f"{imports}\n{theorem.header}\n\n{code}\n"}
        with off_the_clock():
            async with self._turns:
                try:
                    result = await with_retries(lambda: self._post(snippet), retries=RETRIES)
                except Transient as failure:
                    raise Fault(f"The Lean server at {self._url} {failure}. Check env.server.") from None
        error = result.get("error") or result["response"].get("message")
        if error and error.startswith("Lean REPL command timed out"):
            raise Refused(f"Lean was stopped (env.timeout={self._seconds})")
        if error:
            raise Fault(f"The Lean server failed on {theorem.name}: {shorten(error, 400)}")
        messages = result["response"].get("messages") or []
        if errors := [message["data"] for message in messages if message["severity"] == "error"]:
            raise Refused(errors[0])
        return [message["data"] for message in messages]

    async def _post(self, snippet: dict[str, str]) -> dict[str, Any]:
        body = {"snippets": [snippet], "timeout": self._seconds}
        response = await self._client.request("/api/check", body, seconds=2 * self._seconds + QUEUE_SECONDS)
        said = f"answered {response.status}: {shorten(response.reason())}"
        if response.status == 429 or response.status >= 500:
            raise Transient(said)
        try:
            return json.loads(response.text)["results"][0]
        except (ValueError, LookupError, TypeError):
            fix = f"Export its key as {KEY}" if response.status == 401 else "Set env.server to a Kimina Lean Server"
            raise UserError(f"The server at {self._url} {said}. {fix}.") from None
