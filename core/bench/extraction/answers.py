"""From the model's JSON to cells."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core.bench.extraction.asking import ITEMS
from core.bench.extraction.columns import Column
from core.bench.extraction.values import Value, as_text, written_value
from core.bench.records import Piece

GUESS_BELOW = 0.05
LONGEST_GUESS = 40  # characters. Any one wording of a longer text is unlikely, even a right one.
OVERRULED = 0.02  # a token that the model found so unlikely was the schema's choice
CUT_SHORT = 0.5  # the probability that is given to a number which the schema may have ended
_BEFORE_A_COMMA = re.compile(r"-?\d+(\.\d{3})?")
_STRING = r'"(?:[^"\\]|\\.)*"'
# A string is matched whole even if it is no key, so that nothing inside one is taken for a field.
_FIELD = re.compile(rf"(?P<key>{_STRING})(?:\s*:\s*(?P<value>{_STRING}|[-+.\w]+))?")


@dataclass(frozen=True)
class Reading:
    """What the model gave for one cell."""

    value: Value = None
    probability: float | None = None  # None if the engine gave none
    problem: str = ""  # why the cell is empty although the model wrote something
    guess: Value = None  # what it wrote, if that fits the column and is too unlikely to keep


@dataclass(frozen=True)
class TableAnswer:
    parsed: Any
    probabilities: Mapping[str, Sequence[float]]

    @property
    def items(self) -> list[Any]:
        items = self.parsed.get(ITEMS) if isinstance(self.parsed, dict) else None
        return items if isinstance(items, list) else []

    def reading(self, column: Column, item: int = 0) -> Reading:
        objects = self.items if column.per_item else [self.parsed]
        place = item if column.per_item else 0
        if place >= len(objects) or not isinstance(objects[place], dict):
            return Reading()
        probabilities = self.probabilities.get(column.name, ())
        probability = probabilities[place] if place < len(probabilities) else None
        try:
            value = written_value(column, objects[place].get(column.name))
        except ValueError as error:
            return Reading(None, probability, f"{error}.")
        if _is_guess(value, probability):
            return Reading(None, probability, f"The model only guessed {as_text(value)}.", guess=value)
        return Reading(value, probability)

    def typed(self, columns: Sequence[Column]) -> dict[str, Any]:
        """Returns the answer with each value as its cell has it, which is the form in which a suite judges it."""
        answer: dict[str, Any] = {column.name: self.reading(column).value for column in columns if not column.per_item}
        if per_item := [column for column in columns if column.per_item]:
            answer[ITEMS] = [
                {column.name: self.reading(column, item).value for column in per_item}
                for item in range(len(self.items))
            ]
        return answer


def _is_guess(value: Value, probability: float | None) -> bool:
    """A small model invents a value sooner than write null, but finds its own invention very unlikely."""
    if value is None or probability is None:
        return False
    return probability < GUESS_BELOW and len(as_text(value)) <= LONGEST_GUESS


def value_probabilities(pieces: Sequence[Piece]) -> dict[str, list[float]]:
    """Returns, for each key in the JSON that the pieces spell, how likely the model found each of its values.

    That is the product of the probabilities of the value's tokens, before the schema ruled any out.
    """
    text = "".join(piece.text for piece in pieces)
    piece_at = [number for number, piece in enumerate(pieces) for _ in piece.text]  # for each character
    probabilities = defaultdict(list)
    for field in _FIELD.finditer(text):
        if not field["value"]:
            continue
        start, end = field.span("value")
        if field["value"].startswith('"') and end - start > 2:
            start, end = start + 1, end - 1  # the token of a quote also tells how the JSON is laid out
        first, last = piece_at[start], piece_at[end - 1]
        probability = math.prod(piece.probability for piece in pieces[first : last + 1])
        if _may_be_cut_short(field["value"], pieces[last + 1 : last + 3]):
            probability = min(probability, CUT_SHORT)
        try:
            key = json.loads(field["key"])
        except ValueError:  # a server behind Mull may not keep to the schema
            continue
        probabilities[key].append(round(probability, 4))
    return dict(probabilities)


def _may_be_cut_short(value: str, following: Sequence[Piece]) -> bool:
    """JSON ends a number at a comma. If the model was about to write `18,40`, the schema then overrules it."""
    return bool(_BEFORE_A_COMMA.fullmatch(value)) and any(piece.probability < OVERRULED for piece in following)
