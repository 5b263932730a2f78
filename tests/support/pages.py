"""Parses the README and the docs into blocks, inline code, links and headings."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Block:
    line: int
    """The line of its opening fence."""
    language: str
    text: str


class Page:
    def __init__(self, path, root=ROOT):
        self.path, self.root, self.name = path, root, str(path.relative_to(root))

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.path.read_text())

    def _inline(self, *kinds):
        spans = (span for token in self._tokens for span in token.children or ())
        return [span for span in spans if span.type in kinds]

    @property
    def blocks(self):
        tokens = (token for token in self._tokens if token.type in ("fence", "code_block"))
        return [Block(token.map[0] + 1, token.info.strip(), token.content) for token in tokens]

    @property
    def code(self):
        return [span.content for span in self._inline("code_inline")]

    @property
    def links(self):
        spans = self._inline("link_open", "image")
        return [span.attrs.get("href") or span.attrs["src"] for span in spans]

    @property
    def anchors(self):
        """The headings' anchors, as GitHub generates them."""
        titles = (
            "".join(span.content for span in text.children)
            for opening, text in zip(self._tokens, self._tokens[1:], strict=False)
            if opening.type == "heading_open"
        )
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def all_pages(root=ROOT):
    return [Page(path, root) for path in sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")])]


def split_commands(script):
    """Yield the words of each simple command, without variable assignments or redirections."""
    script = re.sub(r"(^|\s)#.*", "", script, flags=re.M).replace("\\\n", " ")
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words, skip_to = [], ""
    for word in (*lexer, "\n"):
        is_operator = bool(word) and set(word) <= set(lexer.punctuation_chars)
        if is_operator and set(word) & set(skip_to or "();|&\n"):
            if words:
                yield words
            words, skip_to = [], ""
        elif skip_to:
            continue
        elif is_operator:
            words, skip_to = words[:-1] if words[-1:] == ["2"] else words, ";|\n"
        elif words or not re.fullmatch(r"\w+=.*|sudo|exec|if|until|while|then|do|!", word):
            words.append(word)
