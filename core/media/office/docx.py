"""Rewrite a docx as it looks with its tracked changes accepted, in markup that anydoc reads."""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from core.media.office.charts import chart_text
from core.media.office.marks import LOWERED, RAISED, Inserts, in_font, marked
from core.media.office.package import RELATION, Package, remove, words_in

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
MIN_SHIFT = 5  # half points. Less only evens out a line.
_OFF = ("0", "false", "off")
_GONE = ("moveFrom", "pPrChange", "rPrChange", "numberingChange", "rt", "rubyPr", "sdtPr", "sdtEndPr")
_WRAPPERS = ("ins", "moveTo", "sdt", "sdtContent", "customXml", "smartTag", "rubyBase", "dir", "bdo")
_SIGNS = {"noBreakHyphen": "-", "ptab": "\t"}


def mark_docx(package: Package, inserts: Inserts) -> None:
    main = package.targets("", "officeDocument")[0]
    styles = _Styles(package.xml("".join(package.targets(main, "styles")[:1])))

    def read(part: str) -> Any:
        root = package.xml(part)
        _accept_changes(root)
        for run in list(root.iter(f"{W}r")):
            _mark_run(run, styles)
        return root

    comments = {
        comment.get(f"{W}id"): " ".join(words_in(comment).split())
        for part in package.targets(main, "comments")
        for comment in read(part)
    }
    for part in [main, *package.targets(main, "footnotes", "endnotes")]:
        root = read(part)
        for reference in list(root.iter(f"{W}commentReference")):
            comment = _paragraph(f" [Comment: {comments.pop(reference.get(f'{W}id'), '')}]")
            next(reference.iterancestors(f"{W}p"), root).extend(comment)
        _insert_the_rest(root, part, package, inserts)
        for body in root.iterfind(f"{W}body"):
            for kind, place in (("header", 0), ("footer", len(body) + 1)):
                texts = dict.fromkeys(_margin(read(margin)) for margin in package.targets(main, kind))
                if lines := [f"{kind.title()}: {text}" for text in texts if text]:
                    body.insert(place, _paragraph(inserts.stand_in("\n".join(lines))))
        package.change(part, root)


class _Styles:
    def __init__(self, root: Any) -> None:
        self._styles = {style.get(f"{W}styleId"): style for style in root.iterfind(f"{W}style")}
        self._resolved: dict[str | None, dict[str, Any]] = {}

    def of(self, run: Any) -> dict[str, Any]:
        """Returns a run's properties by name: its paragraph style's, under its own style's, under its own."""
        own = _properties(run)
        look = next(run.iterancestors(f"{W}p"), run.getparent())[0]  # a search would go through all of its runs
        return self._named(look.find(f"{W}pStyle")) | self._named(own.get("rStyle")) | own

    def _named(self, reference: Any) -> dict[str, Any]:
        name = _value(reference)
        if name not in self._resolved:
            self._resolved[name] = {}  # for styles that are based on each other
            if (style := self._styles.get(name)) is not None:
                self._resolved[name] = self._named(style.find(f"{W}basedOn")) | _properties(style)
        return self._resolved[name]


def _properties(owner: Any) -> dict[str, Any]:
    return {found.tag.removeprefix(W): found for found in owner.iterfind(f"{W}rPr/{W}*")}


def _value(element: Any) -> str | None:
    return None if element is None else element.get(f"{W}val", "true")


def _accept_changes(root: Any) -> None:
    """A paragraph whose end is deleted runs on into the next one, and so has no number."""
    for both in list(root.iter("{*}AlternateContent")):  # a text box is stored twice
        if both.find("{*}Choice//{*}txbxContent") is not None:
            etree.strip_elements(both, "{*}Fallback")
            etree.strip_tags(both, "{*}Choice")
            both.tag = f"{W}sdt"
    for deleted in [*root.iterfind(f".//{W}trPr/{W}del"), *root.iterfind(f".//{W}tcPr/{W}cellDel")]:
        remove(deleted.getparent().getparent())
    ends = [end for tag in ("del", "moveFrom", "vanish") for end in root.iterfind(f".//{W}p/{W}pPr/{W}rPr/{W}{tag}")]
    unended = {end.getparent().getparent().getparent(): end.tag for end in ends if _value(end) not in _OFF}
    for box in root.iter(f"{W}ddList"):  # a form's list stores only the place of what is chosen
        entries = box.findall(f"{W}listEntry")[int(_value(box.find(f"{W}result")) or 0) :]
        if entries and (run := next(box.iterancestors(f"{W}r"), None)) is not None:
            run.addprevious(_paragraph(_value(entries[0]) or "")[0])
    etree.strip_elements(root, f"{W}del", *(W + tag for tag in _GONE))
    for ruby in list(root.iter(f"{W}ruby")):
        ruby.tag = ruby.getparent().tag = f"{W}sdt"
    etree.strip_tags(root, *(W + tag for tag in _WRAPPERS))
    waiting: list[Any] = []  # what runs on into the next paragraph
    for paragraph in [found for found in root.iter(f"{W}p") if found in unended]:
        following = next(paragraph.itersiblings(f"{W}p", f"{W}tbl"), None)
        has_words = any(_visible_texts(paragraph))
        runs_in = has_words and unended[paragraph] == f"{W}vanish"  # such a heading keeps its number
        if following is not None and following.tag == f"{W}p" and not runs_in:
            waiting += paragraph.iterfind(f"{W}*")
            remove(paragraph)
            if following in unended:
                continue
            paragraph = following
        elif not has_words:
            paragraph[:] = []
        place = len(paragraph.findall(f"{W}pPr"))
        paragraph[place:place] = [child for child in waiting if child.tag != f"{W}pPr"]
        waiting = []


def _visible_texts(paragraph: Any) -> Iterator[str]:
    for run in paragraph.iter(f"{W}r"):
        if _value(_properties(run).get("vanish")) in (None, *_OFF):
            yield run.findtext(f"{W}t", "")


def _mark_run(run: Any, styles: _Styles) -> None:
    properties = styles.of(run)
    if _value(properties.get("vanish")) not in (None, *_OFF):
        run[:] = run.findall(f"{W}fldChar")
        return
    shift = _value(properties.get("position")) or ""
    mark = {"superscript": RAISED, "subscript": LOWERED}.get(_value(properties.get("vertAlign")) or "")
    if not mark and shift.lstrip("-").isdecimal() and abs(int(shift)) >= MIN_SHIFT:
        mark = RAISED if int(shift) > 0 else LOWERED
    font = properties["rFonts"].get(f"{W}ascii") if "rFonts" in properties else None
    for child in run:
        tag = child.tag.removeprefix(W)
        if tag == "t":
            child.text = marked(in_font(child.text or "", font), mark)
        elif tag == "sym":
            _as_text(child, marked(in_font(chr(int(child.get(f"{W}char", "20"), 16)), child.get(f"{W}font")), mark))
        elif tag in _SIGNS:
            _as_text(child, _SIGNS[tag])


def _insert_the_rest(root: Any, part: str, package: Package, inserts: Inserts) -> None:
    related = package.related(part)
    for chart in list(root.iterfind(f".//{W}drawing//{{*}}graphicData/{{*}}chart")):
        text = chart_text(package.xml(related[chart.get(f"{RELATION}id")].target))
        _beside(chart, inserts.stand_in(f"\n{text}\n"))
        remove(chart)
    for embedded in list(root.iterfind(f".//{W}object/{{*}}OLEObject")):
        target = related[key].target if (key := embedded.get(f"{RELATION}id")) in related else ""
        noun = "equation" if "Equation" in embedded.get("ProgID", "") else "embedded object"
        pieces = inserts.file(package.read(target), target.rpartition("/")[2], noun)
        _as_text(embedded.getparent(), inserts.stand_in(*pieces))
    for art in list(root.iterfind(".//{*}textpath[@string]")):
        _beside(art, art.get("string"))
    for chunk in list(root.iter(f"{W}altChunk")):
        target = related[chunk.get(f"{RELATION}id")].target
        pieces = inserts.file(package.read(target), target.rpartition("/")[2], "inserted file")
        chunk.getparent().replace(chunk, _paragraph(inserts.stand_in(*pieces)))


def _margin(root: Any) -> str:
    """A header may hold a watermark."""
    marks = [art.get("string") for art in root.iterfind(".//{*}textpath[@string]")]
    return " ".join(" ".join([words_in(root), *marks]).split())


def _beside(drawn: Any, text: str) -> None:
    next(drawn.iterancestors(f"{W}r")).addnext(_paragraph(text)[0])


def _as_text(element: Any, text: str) -> None:
    element.clear()
    element.tag = f"{W}t"
    element.text = text
    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")


def _paragraph(text: str) -> Any:
    paragraph = etree.Element(f"{W}p")
    _as_text(etree.SubElement(etree.SubElement(paragraph, f"{W}r"), f"{W}t"), text)
    return paragraph
