import textwrap
from argparse import Namespace
from contextlib import suppress

from rlexp.config import registry, shipped
from rlexp.core.errors import UserError, suggest
from rlexp.plan import catalogue

Known = dict[str, list[registry.GroupOption]]


def run(arguments: Namespace) -> None:
    searched = registry.folders(arguments.config_dir)
    kinds, categories = _asked(arguments.words)
    for group in kinds or registry.GROUPS:
        known = registry.choices(group or "env", searched)
        entries = _entries(known) if group in ("env", None) else {}
        if group:
            _print_group(group, known, entries)
        else:
            _print_benchmarks(_within(categories, entries))


def _asked(words: list[str]) -> tuple[list[str | None], list[str]]:
    """The groups, with None for the benchmarks, and the categories: the other words that follow `benchmarks`."""
    kinds: list[str | None] = []
    categories = []
    for word in words:
        try:
            kinds.append(None if catalogue.BENCHMARKS in (word, f"{word}s") else catalogue.group_named(word))
        except UserError:
            if None not in kinds:
                raise
            categories.append(word)
    return kinds, categories


def _within(categories: list[str], entries: dict[str, catalogue.CatalogueEntry]) -> dict[str, catalogue.CatalogueEntry]:
    known = {own.card.category for own in entries.values()}
    if unknown := [category for category in categories if category not in known]:
        raise UserError(f"No benchmark has the category {unknown[0]!r}. {suggest(unknown[0], known)}")
    return {name: own for name, own in entries.items() if own.card.category in (categories or known)}


def _entries(known: Known) -> dict[str, catalogue.CatalogueEntry]:
    """A name that clashes stays among the others, which say so."""
    return {name: entry for name, own in known.items() if len(own) == 1 and (entry := catalogue.entry(own[0]))}


def _print_group(group: str, known: Known, entries: dict[str, catalogue.CatalogueEntry]) -> None:
    print(f"{group}:")
    names = [name for name in known if name not in entries]
    for name in names:
        print(f"  {name:<{max(map(len, names))}}  {_line(group, name, known)}")
        if group in ("agent", "backend"):
            print(textwrap.indent(_facts(group, name), " " * (max(map(len, names)) + 2)), end="")
    if absent := sorted({name for plugin in shipped.plugins() for name in plugin.brings(group)} - known.keys()):
        print(f"  and after `rlexp install NAME`: {', '.join(absent)}")
    if entries:
        print(f"  and {len(entries)} benchmarks (`rlexp list benchmarks`):")
        print(textwrap.indent(textwrap.fill(", ".join(entries), 100, break_on_hyphens=False), "    "))


def _facts(group: str, name: str) -> str:
    """Of the class that an entry point of this name gives. A preset of another has none of its own."""
    with suppress(UserError):
        return catalogue.facts(kind) if isinstance(kind := registry.load(group, name), type) else ""
    return ""


def _line(group: str, name: str, known: Known) -> str:
    try:
        choice = registry.choose(group, name, known)
        return catalogue.summary(group, choice) + ("" if choice.source == "rlexp" else f" [{choice.source}]")
    except UserError as error:
        return f"BROKEN: {error}"


def _print_benchmarks(entries: dict[str, catalogue.CatalogueEntry]) -> None:
    rows = [("name", "category", "needs", "use", "run on")]
    for name, own in sorted(entries.items(), key=lambda item: item[1].card.category):
        use = "train, eval" if own.trains else "eval"
        tried = "real rows" if own.card.run_on_real_rows else "declared only"
        rows.append((name, own.card.category, ", ".join(own.card.needs) or "-", use, tried))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    real = sum(own.card.run_on_real_rows for own in entries.values())
    print(
        f"\n{len(entries)} benchmarks. {real} have been run on real rows, the others on invented ones or none.\n"
        "Use one as `rlexp eval env=NAME`. `rlexp show NAME` describes it, and says what it was checked against."
    )
