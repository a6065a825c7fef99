"""Write anydoc's model of a document as Markdown, with its pictures where they stand."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from core.media.office.marks import STRUCK, Inserts, marked
from core.media.office.tables import continued, heading_rows
from core.media.sections import Block, Piece, table_row

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
MAX_SPELLED = 4000  # a larger number is written in digits


class DocumentWriter:
    """Text is first written with marks in it, which `Inserts` replaces."""

    def __init__(self, document: Any, inserts: Inserts, quote: str = "> ") -> None:
        self._document = document
        self._inserts = inserts
        self._quote = quote
        self._assets = document.assets
        self._notes = {note.id: number for number, note in enumerate(document.notes, 1)}
        self._shown: set[int] = set()  # assets

    def blocks(self) -> Iterator[Block]:
        for block in self._document.blocks:
            yield from self._top(block)
        for number, note in enumerate(self._document.notes, 1):
            yield self._block(f"[^{number}]: {self.text(note.blocks)}\n")

    def unplaced_pictures(self) -> list[Piece]:
        """Those of a format for which anydoc does not say where they stand."""
        rest = (asset for asset in self._assets if asset.id not in self._shown)
        return [self._inserts.picture(asset.data) for asset in rest if asset.media_type.startswith("image/")]

    def text(self, blocks: Sequence[Any], *, is_plain: bool = False) -> str:
        return "\n".join(filter(str.strip, (self._one(block, is_plain) for block in blocks)))

    def _top(self, block: Any) -> Iterator[Block]:
        if block.kind != "table":
            written = self._block(f"{self._one(block, is_plain=False)}\n\n")
            if any(not isinstance(piece, str) or piece.strip() for piece in written.pieces):
                yield written
            return
        if block.table.kind == "layout":
            for slot in (slot for row in block.table.grid for slot in row if slot.kind == "origin"):
                for inner in slot.cell.blocks:
                    yield from self._top(inner)
            return
        rows = self._rows(block.table)
        width = max(map(len, rows), default=0)
        rows = [row + [""] * (width - len(row)) for row in rows]
        count = block.table.header_rows or heading_rows(rows)
        headings = "".join(self._inserts.without_stand_ins(table_row(row)) + "\n" for row in rows[:count])
        for number, row in enumerate(rows):
            yield self._block(table_row(row) + "\n" * (1 + (number == len(rows) - 1)), headings * (number >= count))

    def _block(self, text: str, lead: str = "") -> Block:
        return Block(list(self._inserts.pieces_of(text)), lead)

    def _one(self, block: Any, is_plain: bool) -> str:
        match block.kind:
            case "heading":
                return f"{'#' * block.level} {self._inline(block.content, is_plain=True)}"
            case "paragraph":
                return self._inline(block.content, is_plain).strip(" ")
            case "list":
                return "\n".join(self._items(block.list))
            case "table":  # inside a cell or a list
                return "\n".join(f"[{'; '.join(row)}]" for row in self._rows(block.table))
            case "block_quote":
                return (text := self.text(block.blocks)) and self._quote + text.removesuffix("\n*")  # a page's number
            case "code_block":
                return f"```\n{block.text}\n```"
            case "math":
                return f"$${block.text}$$"
        return ""

    def _items(self, listed: Any) -> Iterator[str]:
        for number, item in enumerate(listed.items, listed.start):
            label = "-" if listed.marker == "bullet" else item.marker_label or f"{_numeral(number, listed.marker)}."
            yield f"{label} {self.text(item.blocks)}".replace("\n", "\n  ")

    def _rows(self, table: Any) -> list[list[str]]:
        rows: list[list[str]] = []
        for number, slots in enumerate(table.grid):
            rows.append(row := [])
            for column, slot in enumerate(slots):
                if slot.kind == "origin":
                    row.append(self.text(slot.cell.blocks, is_plain=True))
                else:
                    origin = rows[slot.origin_row][slot.origin_col]
                    is_heading = not slot.origin_row and slots[-1].origin_col != 0
                    is_below = number > slot.origin_row and column == slot.origin_col
                    row.append(continued(origin, is_below=is_below) if is_below or is_heading else "")
        return rows

    def _inline(self, inlines: Sequence[Any], is_plain: bool) -> str:
        def is_bold(inline: Any) -> bool:
            return not is_plain and inline.kind == "text" and inline.style.bold

        groups = groupby(inlines, is_bold)
        return "".join(marked("".join(map(self._span, run)), "**{}**" * bold) for bold, run in groups)

    def _span(self, inline: Any) -> str:
        match inline.kind:
            case "text":
                return marked(inline.text, STRUCK * inline.style.strike)
            case "link":
                text, target = self._inline(inline.content, is_plain=True), inline.target
                is_told = target.kind != "external" or target.value.removeprefix("mailto:").rstrip("/") in text
                return text if is_told else f"{text} ({target.value})"
            case "image":
                self._shown.add(asset := inline.source.asset_id)
                picture = self._inserts.picture(b"" if asset is None else self._assets[asset].data)
                is_seen = not isinstance(picture, str) or not picture
                return self._inserts.stand_in(picture) + ("" if is_seen else f" {inline.alt}".rstrip())
            case "note_ref":
                return f"[^{self._notes.get(inline.note_id, '')}]"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return "[x] " if inline.checked else "[ ] "
        return "\n" if inline.kind == "line_break" else ""


def _numeral(number: int, kind: str) -> str:
    if kind == "decimal" or not 0 < number < MAX_SPELLED:
        return str(number)
    if kind.endswith("alpha"):  # after z come aa and bb
        rounds, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (rounds + 1)
    else:
        text = ""
        for letters, worth in _ROMAN.items():
            times, number = divmod(number, worth)
            text += letters * times
    return text.upper() if kind.startswith("upper") else text
