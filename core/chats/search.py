"""Text as the search index takes it. Scripts without spaces are indexed by character, and found as phrases."""

import re
import unicodedata

_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
_SIGNS = re.compile(r"(?<=[^\W_])[+#]+$")  # that make another word of it, as in C++ and F#
MAX_WORDS = 20
SHORTEST_BEGINNING = 2  # a single letter would gather most of the index


def indexed(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)


def condition(typed: str) -> tuple[str, list[str]]:
    """Returns SQL that selects the rows of `words` with all that was typed, and its parameters.

    A word is found whole or as the beginning of one. The index leaves out emoji and punctuation, so these are looked
    for in the text itself. Nothing typed is an operator.
    """
    phrases = []
    symbols = []
    for word in typed.replace("\0", " ").split()[:MAX_WORDS]:
        emoji = [character for character in word if unicodedata.category(character) == "So"]
        if any(map(str.isalnum, word)):
            phrases.append(_phrase("".join(" " if character in emoji else character for character in word)))
            symbols += emoji + _SIGNS.findall(word)
        else:
            symbols += emoji or [word]
    parameters = list(dict.fromkeys(symbols))[:MAX_WORDS]
    clauses = ["instr(words.text, ?)"] * len(parameters)
    if phrases:
        clauses.append("words MATCH ?")
        parameters.append(" ".join(phrases))
    return " AND ".join(clauses), parameters


def _phrase(word: str) -> str:
    text = indexed(word.replace('"', " "))
    last = re.findall(r"[^\W_]+", text)[-1]
    return f'"{text}"*' if len(last) >= SHORTEST_BEGINNING else f'"{text}"'
