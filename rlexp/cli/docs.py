from argparse import Namespace

from rlexp.config import shipped
from rlexp.core.errors import UserError, suggest


def run(arguments: Namespace) -> None:
    pages = {file.stem: file for file in sorted(shipped.ROOT.glob("docs/*/*.md"))}
    pages |= {plugin.name: plugin.folder / "README.md" for plugin in shipped.plugins()}
    pages["changelog"] = shipped.ROOT / "CHANGELOG.md"
    if not arguments.words:
        print(f"The manual starts at {shipped.ROOT / 'docs/README.md'}. `rlexp docs PAGE` prints one of its pages:")
        for name, file in pages.items():
            print(f"  {name:<18} {file.read_text(encoding='utf-8').partition(chr(10))[0].lstrip('# ')}")
    for word in arguments.words:
        if (name := word.rpartition("/")[2].removesuffix(".md")) not in pages:
            raise UserError(f"The manual has no page {word!r}. {suggest(name, pages)}")
        print(pages[name].read_text(encoding="utf-8"), end="")
