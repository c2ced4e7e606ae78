from argparse import Namespace

from rlexp.config import shipped
from rlexp.core.errors import UserError, suggest

PARTS = ("start", "tasks", "reference", "internals")


def run(arguments: Namespace) -> None:
    pages = {"contents": shipped.ROOT / "docs/README.md"}
    pages |= {file.stem: file for part in PARTS for file in sorted(shipped.ROOT.glob(f"docs/{part}/*.md"))}
    pages |= {plugin.name: plugin.folder / "README.md" for plugin in shipped.plugins()}
    pages["changelog"] = shipped.ROOT / "CHANGELOG.md"
    if not arguments.words:
        print(f"The manual is in {shipped.ROOT / 'docs'}. `rlexp docs PAGE` prints a page; start with `contents`:")
        for name, file in pages.items():
            print(f"  {name:<18} {file.read_text(encoding='utf-8').partition(chr(10))[0].lstrip('# ')}")
    for word in arguments.words:
        if (name := word.rpartition("/")[2].removesuffix(".md")) not in pages:
            raise UserError(f"The manual has no page {word!r}. {suggest(name, pages)}")
        print(pages[name].read_text(encoding="utf-8"), end="")
