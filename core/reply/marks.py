"""The places that an answer names: boxes and points in a picture, and times in a clip."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from core.reply.format import COMMON_FORMAT

MAX_MARKS = 300
_N = r"-?\d{1,5}(?:\.\d{1,8})?"
_GAP = r"\s{0,40}"
_PAIR = rf"{_GAP}{_N}{_GAP},{_GAP}{_N}{_GAP}"
_MARK = re.compile(
    rf"""
      (?P<keyed> ["'](?:bbox_2d|box_2d|bbox|box|point_2d|point)["'] {_GAP} : {_GAP} )
      \[ (?P<list> {_PAIR} (?:,{_PAIR})? ) \]
    | (?P<corners> \( {_PAIR} \) {_GAP} , {_GAP} \( {_PAIR} \) )
    | (?<![\w\]]) \[ (?P<bare> {_PAIR} , {_PAIR} ) \]
    """,
    re.VERBOSE,
)
_LABEL = re.compile(r"""["'](?:label|name|text_content|text)["']\s*:\s*("(?:[^"\\]|\\.)*"|'[^']*')""")
_REACH = 400
_SMALLEST_BARE = 10

_TIME = re.compile(
    r"""
    (?<![\w.:/=\#?%+])
    (?: (?:\d{1,2}:)? \d{1,3}:[0-5]\d (?:\.\d{1,3})? (?![\w:]|\ ?[aApP]\.?[mM]\b)
      | \d{1,5} (?:\.\d{1,3})? (?: \ ?(?:seconds?|secs?|s)\b
                                 | (?=\ ?(?:-|–|to|and)\ ?[\d.]{1,8}\ ?(?:seconds?|secs?|s)\b) )
    )
  | (?<![0-9.:]) \d{1,5} (?:\.\d{1,3})? \ ?秒
""",
    re.VERBOSE,
)
_LEADS_TO_A_PLACE = re.compile(
    r"""
    (?: \b(?:at|from|until|till|since|by|near|around|between|before|then|timestamp) | [<(\[@第在从到至] | ^ )
    (?: \b(?:about|around|roughly|approximately|exactly|the|to|and|or|then|seconds?|secs?)\b | s\b | [\W\d约秒] )*$
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LEADS_TO_A_LENGTH = re.compile(
    r"""
    (?: \b(?:takes?|took|taking|lasts?|lasted|lasting|for|every|within|in|waits?|duration|length|total)\b
      | 持续|需要|时长|用时|共|每 )
    (?: \b(?:about|around|roughly|approximately|exactly|only|just|between|from|to|and|is|of)\b | [\W\d了大约为] )*$
    """,
    re.VERBOSE | re.IGNORECASE,
)
_FOLLOWS_A_LENGTH = re.compile(r"[ -]?(?:long|later|earlier|apart|of|clip|video)\b|钟?[后前内长]", re.IGNORECASE)
_TIME_REACH = 60
_ABOUT_PLACES = re.compile(r"box|locat|where|detect|coordinate|outline|region|框|位置|坐标|定位|哪", re.IGNORECASE)
_ORDINALS = {"first": 1, "second": 2, "third": 3, "fourth": 4, "fifth": 5, "一": 1, "二": 2, "三": 3, "四": 4, "五": 5}
_NTH_CLIP = re.compile(
    r"""
      \b(first|second|third|fourth|fifth|\d{1,2}(?=st|nd|rd|th))\w{0,2}\ (?:recording|clip|video|audio|file|one\b)
    | \b(?:recording|clip|video)\ \#?(\d{1,2})\b(?![:.]\d)
    | 第([一二三四五\d])[个段条](?:录音|视频|音频)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NTH_PICTURE = re.compile(
    r"""
      \b(first|second|third|fourth|fifth|\d{1,2}(?=st|nd|rd|th))\w{0,2}\ (?:picture|image|photo|screenshot|one)
    | \b(?:picture|image|photo)\ \#?(\d{1,2})\b
    | 第([一二三四五\d])[张幅] | 图([一二三四五\d])
    """,
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Mark:
    """A box, or a point if its corners are one. Coordinates are shares of the picture's sides."""

    label: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def is_point(self) -> bool:
        return (self.left, self.top) == (self.right, self.bottom)

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)

    def pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        return (
            round(self.left * width),
            round(self.top * height),
            round(self.right * width),
            round(self.bottom * height),
        )

    def overlap(self, other: "Mark") -> float:
        """Intersection over union."""
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        shared = max(width, 0) * max(height, 0)
        return shared and shared / (self.area + other.area - shared)


def find_marks(answer: str, scale: int = COMMON_FORMAT.box_scale) -> list[Mark]:
    """Those under a key of Qwen's; or if there is none, whatever four numbers look like a box. JSON may be cut off."""
    found = list(_marks(answer, scale))
    return ([mark for keyed, mark in found if keyed] or [mark for _, mark in found])[:MAX_MARKS]


def marks_to_draw(question: str, answer: str, scale: int) -> list[Mark]:
    """A plain list of four numbers is drawn only where the talk is of places in a picture."""
    is_keyed = any(keyed for keyed, _ in _marks(answer, scale))
    return find_marks(answer, scale) if is_keyed or _ABOUT_PLACES.search(f"{question} {answer}") else []


def picture_meant(question: str, answer: str, names: Sequence[str], just_sent: int) -> int:
    """Returns the index of the picture that the question or the answer names, or else that of the latest.

    If the question came with several pictures (`just_sent`), "the first" is counted among those.
    """
    for text in (question, answer):
        if named := [index for index, name in enumerate(names) if name in text]:
            return named[-1]
        if match := _NTH_PICTURE.search(text):
            number = _ordinal(match)
            counted = just_sent if just_sent >= max(number, 2) else len(names)
            if 1 <= number <= counted:
                return len(names) - counted + number - 1
    return len(names) - 1


def clips_named(text: str, names: Sequence[str]) -> list[tuple[int, int]]:
    """Returns each place where the text names a clip, or counts to one, with that clip's index."""
    if len(names) < 2:
        return []
    by_name = {name: index for index, name in enumerate(names) if name}
    pattern = "|".join(map(re.escape, sorted(by_name, key=len, reverse=True))) or "(?!)"
    named = [(found.start(), by_name[found[0]]) for found in re.finditer(pattern, text)]
    counted = [(found.start(), _ordinal(found) - 1) for found in _NTH_CLIP.finditer(text)]
    return sorted(named + [(at, index) for at, index in counted if 0 <= index < len(names)])


def _ordinal(match: re.Match[str]) -> int:
    word = "".join(match.groups("")).lower()
    return int(word) if word.isdecimal() else _ORDINALS.get(word, 0)


def _marks(answer: str, scale: int) -> Iterator[tuple[bool, Mark]]:
    for match in _MARK.finditer(answer):
        numbers = [float(n) for n in re.findall(_N, match["list"] or match["corners"] or match["bare"])]
        left, top, right, bottom = (numbers * 2)[:4]
        if match["keyed"]:
            if match["keyed"][1:].startswith("box_2d"):  # Gemma's key, under which y comes first
                top, left, bottom, right = left, top, right, bottom
            (left, right) = sorted((left, right))
            (top, bottom) = sorted((top, bottom))
        elif min(right - left, bottom - top) < _SMALLEST_BARE or min(numbers) < 0 or max(numbers) > scale:
            continue
        shares = (min(max(value / scale, 0), 1) for value in (left, top, right, bottom))
        yield bool(match["keyed"]), Mark(_label(answer, match) if match["keyed"] else "", *shares)


def _label(answer: str, match: re.Match[str]) -> str:
    """The one in the same object."""
    before = re.split("[{}]", answer[max(match.start() - _REACH, 0) : match.start()])[-1]
    after = answer[match.end() : match.end() + _REACH]
    label = _LABEL.search(after)
    label = label if label and "}" not in after[: label.start()] else _LABEL.search(before)
    try:
        return json.loads(label[1]).encode(errors="replace").decode() if label else ""
    except ValueError:
        return label[1][1:-1] if label else ""


def find_times(text: str) -> Iterator[re.Match[str]]:
    """Yields the times that name a moment, as in "at 5 seconds", but no lengths, as in "it takes 5 seconds"."""
    for match in _TIME.finditer(text):
        before = text[max(match.start() - _TIME_REACH, 0) : match.start()]
        if _LEADS_TO_A_LENGTH.search(before) or _FOLLOWS_A_LENGTH.match(text, match.end()):
            continue
        if ":" in match[0] or _LEADS_TO_A_PLACE.search(before):
            yield match


def seconds_of(time: str) -> float:
    """Of a text that `find_times` found."""
    return sum(float(part) * 60**power for power, part in enumerate(reversed(re.findall(r"\d[\d.]*", time))))


COLOURS = 6


def literal(text: str) -> str:
    """Text for the inside of an HTML element, with nothing left that Markdown or maths would act on."""
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};" if match[0].isascii() else match[0], text)


def visible(text: str) -> str:
    """Spells out the characters that would hide or reorder others, for text that a user must judge before acting."""
    return regex.sub(r"[\p{C}--\n]", lambda match: ascii(match[0])[1:-1], text, flags=regex.VERSION1)


def marked_picture(address: str, name: str, size: tuple[int, int], marks: Sequence[Mark], seen_at: str = "") -> str:
    labels = list(dict.fromkeys(mark.label for mark in marks))
    drawn = "".join(_drawn(mark, size, labels.index(mark.label) % COLOURS) for mark in marks)
    seen = f". The model saw it at {literal(seen_at)}." if seen_at else ""
    return (
        f'<figure class="marked"><div class="frame"><img src="{address}" alt="{literal(name)}">{drawn}</div>'
        f"<figcaption>{literal(name)}, {size[0]} × {size[1]}{seen}</figcaption></figure>"
    )


def _drawn(mark: Mark, size: tuple[int, int], colour: int) -> str:
    left, top, right, bottom = mark.pixels(*size)
    where = f"({left}, {top})" if mark.is_point else f"({left}, {top}) to ({right}, {bottom})"
    place = f"left:{mark.left:.2%};top:{mark.top:.2%}"
    place += "" if mark.is_point else f";width:{mark.right - mark.left:.2%};height:{mark.bottom - mark.top:.2%}"
    classes = ["point" if mark.is_point else "box", f"colour-{colour}"]
    if mark.top < 0.1:
        classes.append("high")
    if mark.left > 0.7:
        classes.append("far")
    label = f"<span>{literal(mark.label)}</span>" if mark.label else ""
    return f'<div class="{" ".join(classes)}" style="{place}" title="{where}">{label}</div>'
