"""Text as the search index takes it. Scripts without spaces are indexed by character, and found as phrases."""

import re

_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
MOST_WORDS = 20


def indexed(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)


def query(typed: str) -> str:
    """Every word, as the beginning of one. Nothing typed is an operator."""
    words = [word for word in typed.replace("\0", " ").split() if any(map(str.isalnum, word))][:MOST_WORDS]
    return " ".join('"' + indexed(word.replace('"', " ")) + '"*' for word in words)
