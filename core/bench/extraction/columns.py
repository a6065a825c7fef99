"""Read a list of columns as people type it: `service, date: date, total: number, paid: yes/no, kind: food|travel`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from core.request.errors import RequestError

Kind = Literal["text", "number", "date", "yes/no", "choice"]

EXAMPLE = "shop, date: date, total: number, paid: yes/no, kind: food|travel"
MAX_COLUMNS = 50
MAX_CHARACTERS = 4000
RESERVED = ("file", "unsure", "error")  # Mull adds these columns to an export
_SPELLINGS: dict[Kind, str] = {
    "text": "text string str",
    "number": "number numeric num integer int decimal float amount money currency price",
    "date": "date",
    "yes/no": "yes/no no/yes yesno y/n true/false boolean bool",
}
_USUAL_NAMES: dict[Kind, str] = {
    "number": "total subtotal amount price cost sum tax vat tip quantity qty",
    "date": "date",
}
_ENTRY = re.compile(r"(?:\([^()\r\n]*\)|[^,;、\t\r\n])+")  # a comma inside round brackets belongs to the name
_BULLET = re.compile(r"^([-*•]|\d+[.)]|and)\s+")
_ITEM_LIST = re.compile(r"(?P<label>[^,;、\t\r\n\[\]]*)\[(?P<columns>[^\[\]]*)\]")
_DATE_FORM = re.compile(r"([dmy]{1,4}[-/. ]){2}[dmy]{1,4}", re.IGNORECASE)
_PLAIN_PUNCTUATION = str.maketrans("，；：（）［］｜／＝", ",;:()[]|/=", "\ufeff\u200b")
_QUOTES = "\"'`“”‘’ "


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind = "text"
    choices: tuple[str, ...] = ()
    per_item: bool = False  # it has a value for each item in a file, and each item gets a row


@lru_cache(16)
def parse_columns(typed: str) -> tuple[Column, ...]:
    """The columns in square brackets are those of a file's items."""
    try:
        return _checked(_parse(typed))
    except ValueError as error:
        raise RequestError(f"The columns cannot be understood: {error}. Write them as: {EXAMPLE}") from error


def _parse(typed: str) -> list[Column]:
    if len(typed) > MAX_CHARACTERS:
        raise ValueError(f"they take over {MAX_CHARACTERS:,} characters")
    text = unicodedata.normalize("NFC", typed.translate(_PLAIN_PUNCTUATION))
    if any(unicodedata.category(character) in ("Cc", "Cs") and not character.isspace() for character in text):
        raise ValueError("they hold a control character")
    items = _ITEM_LIST.search(text)
    if not items:
        return _listed(text)
    label = _BULLET.sub("", items["label"].lstrip()).strip(" :=")
    if label.casefold() not in ("", "items", "rows"):
        raise ValueError(f"square brackets hold the columns of items, so they cannot follow {label} without a comma")
    per_item = _listed(items["columns"], per_item=True)
    if not per_item:
        raise ValueError("the square brackets hold no column")
    return [*_listed(text[: items.start()]), *per_item, *_listed(text[items.end() :])]


def _listed(text: str, *, per_item: bool = False) -> list[Column]:
    if re.search(r"[\[\]{}]", text):
        raise ValueError("only one pair of square brackets may stand in them, as in shop, [item, price]")
    entries = [_BULLET.sub("", entry.strip()).strip(_QUOTES) for entry in _ENTRY.findall(text)]
    return [_column(" ".join(entry.split()), per_item) for entry in entries if entry]


def _column(entry: str, per_item: bool) -> Column:
    name, written_kind = _name_and_kind(entry.removesuffix("."))
    if not any(character.isalnum() for character in name) or "|" in name:
        raise ValueError(f"{entry!r} has no name")
    if not written_kind:
        return Column(name, _usual_kind(name), per_item=per_item)
    if kind := _kind_spelt(written_kind):
        return Column(name, kind, per_item=per_item)
    if _DATE_FORM.fullmatch(written_kind):
        raise ValueError(f"a date has no form of its own, so write {name}: date, and name the order in the question")
    separator = "|" if "|" in written_kind else "/"
    choices = dict.fromkeys(choice.strip(_QUOTES) for choice in written_kind.strip("()").split(separator))
    if len(choices) < 2 or "" in choices or ":" in written_kind:
        raise ValueError(f"{name} cannot be {written_kind!r}, but text, number, date, yes/no, or choices parted by |")
    return Column(name, "choice", tuple(choices), per_item)


def _name_and_kind(entry: str) -> tuple[str, str]:
    """`total (number)` is the same as `total: number`, but `total (EUR)` is all name."""
    bracketed = re.fullmatch(r"([^:]+)\((.+)\)", entry)
    if bracketed and (_kind_spelt(bracketed[2]) or "|" in bracketed[2]):
        return bracketed[1].strip(_QUOTES), bracketed[2]
    name, _, kind = entry.replace("=", ":", 1).partition(":")
    return name.strip(_QUOTES), kind.strip(_QUOTES)


def _kind_spelt(written: str) -> Kind | None:
    word = re.sub(r"\s*(?:[|/]|\bor\b)\s*", "/", written.casefold())
    return next((kind for kind, spellings in _SPELLINGS.items() if word in spellings.split()), None)


def _usual_kind(name: str) -> Kind:
    """A name that ends in a word such as `total` or `date` needs no type."""
    words = re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", name).casefold())
    kinds = {word: kind for kind, usual in _USUAL_NAMES.items() for word in usual.split() if word in words}
    if "and" in words or len(set(kinds.values())) > 1:
        raise ValueError(f"{name!r} may be several, so part them with commas, or give it a type")
    return kinds.get(words[-1], "text") if words else "text"


def _checked(columns: list[Column]) -> tuple[Column, ...]:
    if not columns:
        raise ValueError("there are none")
    if len(columns) > MAX_COLUMNS:
        raise ValueError(f"there are over {MAX_COLUMNS}")
    seen = set()
    for column in columns:
        name = column.name.casefold()
        if name in RESERVED:
            raise ValueError(f"Mull adds a column {name} itself, so leave it out or give it another name")
        if name in seen:
            raise ValueError(f"two are named {column.name}")
        seen.add(name)
    return tuple(columns)


ITEMS = "[items]"
"""The key of the list of items. No column can have this name."""
MAX_TEXT = 2000  # characters in a value, so that a model that repeats itself still ends its JSON
MAX_FIGURES = 40  # the same for a number or a date
_DESCRIPTIONS = {"text": "text", "number": "a number", "date": "a date as YYYY-MM-DD", "yes/no": "true or false"}


def table_prompt(columns: Sequence[Column], remark: str) -> str:
    """`remark` is whatever else the user wants to tell the model."""
    lines = ["Read the file, and answer in JSON with these fields:"]
    lines += [f"- {_described(column)}" for column in columns if not column.per_item]
    if per_item := [column for column in columns if column.per_item]:
        lines.append(f"- {ITEMS}: a list with an object for each item, which has:")
        lines += [f"  - {_described(column)}" for column in per_item]
    lines.append("Use null for a value that is not there. Do not guess.")
    return "\n".join([*lines, remark]).strip()


def _described(column: Column) -> str:
    kind = f"one of {', '.join(column.choices)}" if column.choices else _DESCRIPTIONS[column.kind]
    return f"{column.name}: {kind}"


def table_schema(columns: Sequence[Column]) -> dict[str, Any]:
    """Every value may be null, so the model is never forced to invent one."""
    fields = {column.name: _value_schema(column) for column in columns if not column.per_item}
    if per_item := {column.name: _value_schema(column) for column in columns if column.per_item}:
        fields[ITEMS] = {"type": "array", "items": object_schema(per_item)}
    return object_schema(fields)


def object_schema(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _value_schema(column: Column) -> dict[str, Any]:
    if column.choices:
        return {"enum": [*column.choices, None]}
    if column.kind == "yes/no":
        return {"type": ["boolean", "null"]}
    if column.kind == "number":  # as a string, the model can copy `18,40` as it is printed
        return {"type": ["number", "string", "null"], "maxLength": MAX_FIGURES}
    return {"type": ["string", "null"], "maxLength": MAX_TEXT if column.kind == "text" else MAX_FIGURES}
