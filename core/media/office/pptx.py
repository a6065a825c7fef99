"""Mark in a pptx where each slide begins, and what anydoc would pass over."""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from core.media.limits import limits
from core.media.office.charts import chart_text
from core.media.office.marks import LOWERED, NEW_SECTION, RAISED, STRUCK, Inserts, in_font, marked
from core.media.office.package import RELATION, Package, remove, words_in
from core.media.sections import Piece
from core.request.errors import MediaError

P = "{http://schemas.openxmlformats.org/presentationml/2006/main}"
A = "{http://schemas.openxmlformats.org/drawingml/2006/main}"


def mark_pptx(package: Package, inserts: Inserts) -> list[str]:
    """Returns the slides' titles."""
    main = package.targets("", "officeDocument")[0]
    related = package.related(main)
    parts = [related[slide.get(f"{RELATION}id")].target for slide in package.xml(main).iterfind(f"{P}sldIdLst/*")]
    hidden = []
    seen: set[str] = set()  # layouts and their words, which go in once
    check_slides(len(parts), package.name)
    for part in parts:
        slide = package.xml(part)
        hidden.append(slide.get("show") in ("0", "false"))
        _mark_slide(slide.find(f"{P}cSld/{P}spTree"), part, package, inserts)
        layouts = package.targets(part, "slideLayout") if slide.get("showMasterSp") != "0" else []
        for layout in set(layouts) - seen:
            seen.add(layout)
            words = [text for text in _standing_words(package, layout) if text not in seen]
            seen.update(words)
            slide.find(f"{P}cSld/{P}spTree").append(_shape(inserts.stand_in("\n".join(words))))
        package.change(part, slide)
        for notes in package.targets(part, "notesSlide"):
            mark_runs(root := package.xml(notes))
            package.change(notes, root)
    return slide_titles(hidden)


def check_slides(count: int, name: str) -> None:
    if count > limits().pages:
        raise MediaError(f"{name} has over {limits().pages:,} slides: cut out the part that matters.")


def slide_titles(hidden: list[bool]) -> list[str]:
    return [f"slide {n} of {len(hidden)}{' (hidden)' * is_hidden}" for n, is_hidden in enumerate(hidden, 1)]


def mark_runs(root: Any) -> None:
    for run in root.iterfind(f".//{A}r[{A}rPr][{A}t]"):
        text, properties = run.find(f"{A}t"), run.find(f"{A}rPr")
        fonts = {font.tag: font.get("typeface") for font in properties}
        words = in_font(text.text or "", fonts.get(f"{A}latin"))
        words = "".join(in_font(sign, fonts.get(f"{A}sym")) if sign >= "\uf000" else sign for sign in words)
        shift = float(properties.get("baseline", "0").rstrip("%"))
        words = marked(words, (RAISED if shift > 0 else LOWERED) if shift else None)
        text.text = marked(words, STRUCK if properties.attrib.pop("strike", "noStrike") != "noStrike" else None)


def _mark_slide(shapes: Any, part: str, package: Package, inserts: Inserts) -> None:
    """The shapes keep the order in which PowerPoint reads them aloud, but the title comes first."""
    related = package.related(part)
    for both in list(shapes.iterfind(".//{*}AlternateContent")):  # a shape with a newer feature is stored twice
        if both.getparent().tag in (f"{P}spTree", f"{P}grpSp"):
            both[:] = both.findall(f"{{*}}Choice/{P}sp") or both.findall("{*}Fallback/*")
            both.tag = f"{P}grpSp"
    for hidden in shapes.xpath(".//*[*/*[local-name()='cNvPr'][@hidden='1' or @hidden='true']]"):
        remove(hidden)
    mark_runs(shapes)
    for place in list(shapes.iter(f"{P}ph")):
        shape = place.getparent().getparent().getparent()
        if place.get("type") in ("title", "ctrTitle"):
            shapes.insert(0, shape)
        elif place.get("type") in ("dt", "ftr"):
            remove(place)

    def target(element: Any, attribute: str = "id") -> str:
        return related[key].target if (key := element.get(RELATION + attribute)) in related else ""

    def insides(shape: Any) -> Iterator[Piece]:
        for chart in shape.iterfind(".//{*}graphicData/{*}chart"):
            yield chart_text(package.xml(target(chart)))
        for embedded in shape.findall(f".//{P}oleObj")[:1]:
            name = target(embedded)
            yield from inserts.file(package.read(name), name.rpartition("/")[2], "embedded object")

    for frame in list(shapes.iter(f"{P}graphicFrame")):
        if pieces := list(insides(frame)):
            frame.getparent().replace(frame, _shape(inserts.stand_in(*pieces)))
    for fill in list(shapes.iterfind(f".//{P}sp/{P}spPr/{A}blipFill/{A}blip")):
        shape = fill.getparent().getparent().getparent()
        if shape.find(".//{*}oMath") is None:
            shape.addprevious(_shape(inserts.stand_in(inserts.picture(package.read(target(fill, "embed"))))))
    after = [inserts.lost("clip or sound") for _ in shapes.iter(f"{A}videoFile", f"{A}audioFile")]
    after += _arrows(shapes, inserts)
    for comments in package.targets(part, "comments"):
        after += [f"[Comment: {text.text}]" for text in package.xml(comments).iter("{*}text", "{*}t") if text.text]
    shapes.insert(0, _shape(NEW_SECTION))
    shapes.append(_shape(inserts.stand_in("\n".join(after))))


def _standing_words(package: Package, layout: str) -> list[str]:
    """What a slide's layout and master show on it, such as "Confidential"."""
    root = package.xml(layout)
    roots = [root, *map(package.xml, package.targets(layout, "slideMaster") if root.get("showMasterSp") != "0" else [])]
    shapes = (shape for root in roots for shape in root.iter(f"{P}sp") if shape.find(f".//{P}ph") is None)
    return [words for shape in shapes if (words := words_in(shape).replace("‹#›", ""))]


def _arrows(shapes: Any, inserts: Inserts) -> Iterator[str]:
    """A line that joins two shapes is given by their words."""
    labels = {name.get("id"): name.getparent().getparent() for name in shapes.iterfind(f".//{P}nvSpPr/{P}cNvPr")}
    has_loose_lines = False
    for line in shapes.iter(f"{P}cxnSp"):
        ends = [labels.get(end.get("id")) for end in line.iter(f"{A}stCxn", f"{A}endCxn")]
        names = [" ".join(words_in(end).split())[:100] for end in ends if end is not None]
        back, forth = (
            any(end.get("type", "none") != "none" for end in line.iter(A + tag)) for tag in ("headEnd", "tailEnd")
        )
        if len(names) == 2 and all(names):
            yield f"{names[0]} {'↔' if back and forth else '←' if back else '→' if forth else '—'} {names[1]}"
        else:
            has_loose_lines = True
    if has_loose_lines:
        yield inserts.lost("drawing")


def _shape(text: str) -> Any:
    element = shape = etree.Element(f"{P}sp")
    for tag in (f"{P}txBody", f"{A}p", f"{A}r", f"{A}t"):
        element = etree.SubElement(element, tag)
    element.text = text
    return shape
