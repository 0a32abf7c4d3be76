"""Accepts indents made of tabs, and the no-break spaces that copying from a page leaves.

YAML allows neither. They become spaces where they are layout, and stay as they are inside values.
"""

import re

import yaml

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_LAYOUT = re.compile(r"(?m)^\t[\t ]*|^[ \xa0]+|(?<=[:,-])\xa0")
_INDENT = re.compile(r"(?<=\n)[ \t\xa0]*")


def with_plain_layout(text: str) -> str:
    """Raises yaml.YAMLError. Each character keeps its place."""
    plain = _LAYOUT.sub(lambda found: " " * len(found[0]), text)
    if plain == text:
        return text
    pieces, done = [], 0
    for token in yaml.scan(plain, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken):
            start, end = token.start_mark.index, token.end_mark.index
            pieces += [plain[done:start], _value(text[start:end], token.style in ("|", ">"))]
            done = end
    return "".join([*pieces, plain[done:]])


def line_with_a_stray_tab(text: str) -> int | None:
    """In a file that is indented with spaces, no one can tell how deep a tab is meant to be."""
    tabbed = re.search(r"(?m)^\t[ \t]*[^\s#]", text)
    is_mixed = tabbed and re.search(r"(?m)^ +[^\s#]", text)
    return text.count("\n", 0, tabbed.start()) + 1 if tabbed and is_mixed else None


def _value(written: str, is_block: bool) -> str:
    """In a block of text, what is indented further than its first line belongs to the text."""
    first = re.search(r"\n( +|\t+|[ \xa0]+)(?=[^ \n\xa0])", written) if is_block else None
    depth = len(first[1]) if first else len(written)
    return _INDENT.sub(lambda found: " " * len(found[0][:depth]) + found[0][depth:], written)
