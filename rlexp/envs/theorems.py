"""Generated theorems in core Lean, each with a proof. No single tactic closes every family.

A family always writes a theorem in one form, with the same variable names, so equal content is equal text.
"""

import itertools
import random
from collections.abc import Callable
from typing import Literal

Family = Literal[
    "linear", "ring", "lists", "logic", "finite", "induction", "witness",
    "root", "implication", "refutation",
]  # fmt: skip
Generated = tuple[str, str]  # what follows `theorem NAME`, and its tactic proof


def linear(rng: random.Random, level: int) -> Generated:
    gap = rng.randint(1, 30)
    slack = rng.randint(1, 30)
    k = rng.randint(2, 9)
    if level == 1:
        return f"(a b : Nat) (h : a + {gap} ≤ b) : a < b + {slack}", "omega"
    if level == 2:
        return f"(a b : Nat) (h : {k} * a + {gap} = b) : a + {gap} < b + {slack}", "omega"
    return f"(a b : Nat) (h : a % {k} = 1) (g : b = a + {k * gap}) : b % {k} < {slack + 1}", "omega"


def ring(rng: random.Random, level: int) -> Generated:
    c, d = sorted((rng.randint(2, 25), rng.randint(2, 25)))
    if level == 1:
        return f"(x : Int) : {c} * (x + {d}) = {c} * x + {c * d}", "grind"
    if level == 2:
        return f"(x : Int) : (x + {c}) * (x + {d}) = x * x + {c + d} * x + {c * d}", "grind"
    return f"(x y : Int) : (x + {c}) * (y - {d}) = x * y + {c} * y - {d} * x - {c * d}", "grind"


def lists(rng: random.Random, level: int) -> Generated:
    items = sorted(rng.sample(range(1, 40), level + 1))
    if level == 1:
        return f"(l : List Nat) : (l ++ {items}).length = l.length + {len(items)}", "simp"
    if level == 2:
        return f"(l : List Nat) : {rng.choice(items)} ∈ l ++ {items}", "simp"
    return f"(l : List Nat) : (l ++ {items}).reverse = {items[::-1]} ++ l.reverse", "simp"


def logic(rng: random.Random, level: int) -> Generated:
    """A random formula that follows from another, by its truth table."""
    rows = frozenset(itertools.product((False, True), repeat=3))

    def formula(size: int) -> tuple[str, frozenset[tuple[bool, ...]]]:
        if size == 1:
            i = rng.randrange(3)
            holds = frozenset(row for row in rows if row[i])
            return ("pqr"[i], holds) if rng.random() < 0.7 else ("¬" + "pqr"[i], rows - holds)
        (left, a) = formula(size - 1)
        (right, b) = formula(1)
        symbol, holds = rng.choice([("∧", a & b), ("∨", a | b), ("→", (rows - a) | b)])
        return f"{f'({left})' if size > 2 else left} {symbol} {right}", holds

    while True:
        (given, a) = formula(level + 1)
        (goal, b) = formula(min(level + 1, 3))
        atoms = "".join(dict.fromkeys(letter for letter in given + goal if letter in "pqr"))
        if a and a < b < rows and "pqr".startswith(atoms):  # one naming of each theorem
            return f"({' '.join(atoms)} : Prop) (h : {given}) : {goal}", "grind"


def finite(rng: random.Random, level: int) -> Generated:
    while True:
        modulus = rng.randint(5, 20 + 10 * level)
        power = level + 1
        missed = sorted(set(range(modulus)) - {k**power % modulus for k in range(modulus)})
        if missed:
            return f": ∀ k : Fin {modulus}, k.val ^ {power} % {modulus} ≠ {rng.choice(missed)}", "decide"


def witness(rng: random.Random, level: int) -> Generated:
    w = rng.randint(2, 9)
    c = rng.randint(1, 40)
    if level == 1:
        return f": ∃ m : Nat, m * {c + 1} = {w} * {c + 1}", f"exists {w}"
    if level == 2:
        return f": ∃ m : Nat, m * m + {c} = {w * w + c}", f"exists {w}"
    return f": ∃ m : Nat, m * (m + {c}) = {w * (w + c)}", f"exists {w}"


def induction(rng: random.Random, level: int) -> Generated:
    start = rng.randint(1, 30)
    c = rng.randint(2, 20)
    step, claim = [
        (f"{c}", f"= {c} * n + {start}"),
        (f"{c} * i", f"≥ {start}"),
        (f"{c} + i", f"≥ n + {start}"),
    ][level - 1]
    given = f"(f : Nat → Nat) (h : f 0 = {start}) (g : ∀ i, f (i + 1) = f i + {step}) (n : Nat)"
    return f"{given} : f n {claim}", "induction n <;> grind"


def _product(rng: random.Random, level: int) -> tuple[str, str, int]:
    """A polynomial in `n`, its value as a product, and the factor that is `n`. Unification does not find that one."""
    n = rng.randint(100, 999) if level == 1 else rng.randint(1000, 9999)
    c = rng.randint(2, 99)
    return f"n * n + {c} * n", f"{n} * {n + c}" if level < 3 else f"{n + c} * {n}", n


def root(rng: random.Random, level: int) -> Generated:
    polynomial, value, n = _product(rng, level)
    return f": ∃ n : Nat, {polynomial} = {value}", f"exists {n}"


def implication(rng: random.Random, level: int) -> Generated:
    polynomial, value, n = _product(rng, level)
    return f"(p : Nat → Prop) (q : Prop) (h : ∀ n, p ({polynomial}) → q) (g : p ({value})) : q", f"exact h {n} g"


def refutation(rng: random.Random, level: int) -> Generated:
    polynomial, value, n = _product(rng, level)
    return f"(h : ∀ n : Nat, {polynomial} ≠ {value}) : False", f"exact h {n} rfl"


_BY_AUTOMATION = (linear, ring, lists, logic, finite, induction)
_BY_A_NUMBER = (witness, root, implication, refutation)
FAMILIES: dict[str, Callable[[random.Random, int], Generated]] = {
    family.__name__: family for family in (*_BY_AUTOMATION, *_BY_A_NUMBER)
}
# Three of the five need a large number from the statement, so no one reply proves half of them.
DEFAULT_FAMILIES: list[Family] = ["root", "ring", "finite", "implication", "refutation"]
