"""Text as the search index takes it. Scripts without spaces are indexed by character, and found as phrases."""

import re

_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
MOST_WORDS, SHORTEST_BEGINNING = 20, 3  # a shorter one would gather most of the index


def indexed(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)


def query(typed: str) -> str:
    """Every word, whole or as the beginning of one. Nothing typed is an operator."""
    words = [word for word in typed.replace("\0", " ").split() if any(map(str.isalnum, word))][:MOST_WORDS]
    return " ".join(_phrase(word) for word in words)


def _phrase(word: str) -> str:
    text = indexed(word.replace('"', " "))
    last = re.findall(r"[^\W_]+", text)[-1]
    return f'"{text}"' + "*" * (len(last) >= SHORTEST_BEGINNING)
