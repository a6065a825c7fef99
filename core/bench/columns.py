"""The columns of a suite's file, under the names that people give them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BYTES = 20_000_000
MAX_CASES = 10_000
COLUMNS = {
    "file": "file files filename filepath path image images imagepath imagefile picture photo video clip media",
    "question": "question prompt query",
    "expected": "expected expectedanswer expectedvalue expectedoutput expectedresult expect groundtruth answer",
    "check": "check checktype checks",
    "tolerance": "tolerance tol",
    "earlier_turns": "earlierturns",
    "columns": "tablecolumns",
}
"""Each column's spellings, as `keyword` gives them, with the likeliest first."""


@dataclass(frozen=True)
class RawCase:
    """A row of a table or an object of JSON, before it is checked."""

    place: str  # such as "line 3"
    cells: Mapping[str, Any] = field(default_factory=dict)  # by column
    problem: str = ""  # why it has no cells


def find_columns(names: Sequence[Any]) -> dict[str, int]:
    """Returns the position of each column among the names.

    Of two names for one column, the likelier counts: in a sheet of results, `answer` stands beside `expected`.
    """
    keywords = [keyword(name) for name in names]
    positions = {}
    for column, spellings in COLUMNS.items():
        present = [spelling for spelling in spellings.split() if spelling in keywords]
        if not present:
            continue
        if keywords.count(present[0]) > 1:
            raise ValueError(f"two columns are named {present[0]}: rename one")
        positions[column] = keywords.index(present[0])
    return positions


def keyword(name: Any) -> str:
    """Reduces `Expected answer (text)` to `expectedanswer`."""
    without_remark = re.sub(r"\(.*\)", "", str(name))
    return re.sub(r"[\W_]", "", without_remark).casefold()


def cell_text(value: Any) -> str:
    """Returns a cell as a spreadsheet shows it, without the spaces and invisible marks that pasting leaves."""
    if value is None:
        return ""
    if isinstance(value, str):
        text = value
    elif isinstance(value, float):
        text = f"{value:.15g}"
    else:
        text = json.dumps(value, ensure_ascii=False, default=str)
    text = text.encode(errors="replace").decode()  # JSON can spell half of a character
    return text.strip().strip("\ufeff\u200b")
