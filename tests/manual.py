"""The README and the pages under docs/, as the tests read them."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TOKENS = {path: MarkdownIt("commonmark").enable("table").parse(text) for path, text in PAGES.items()}


def blocks(language):
    return [t.content for tokens in TOKENS.values() for t in tokens if t.type == "fence" and t.info == language]


def block(language, containing):
    (found,) = [text for text in blocks(language) if containing in text]
    return found
