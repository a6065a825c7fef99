"""A chart as a table of its values, in any of the three formats."""

from contextlib import suppress
from itertools import zip_longest
from typing import Any

from lxml import etree

from core.media.office.number_formats import as_meant, shown
from core.media.office.package import words_in
from core.media.sections import table_row


def chart_text(chart: Any) -> str:
    """A chart's part holds the values that it draws, which say more than its look does."""
    kinds = [etree.QName(plot).localname for plot in chart.iterfind(".//{*}plotArea/*")]
    kind = " and ".join(name.removesuffix("Chart") for name in kinds if name.endswith("Chart"))
    titles = " / ".join(filter(None, map(words_in, chart.iter("{*}title"))))
    lines = [f"Chart ({kind}){f': {titles}' if titles else ''}"]
    for data in chart.iterfind(".//{*}chartData/{*}data/*/{*}lvl"):  # of the newer kinds, such as a waterfall
        lines.append(table_row(point.text or "" for point in data))
    last_labels = None
    for series in chart.iter("{*}ser"):
        labels = _points(series, "cat") or _points(series, "xVal")
        if labels and labels != last_labels:
            lines.append(table_row(["", *labels]))
            last_labels = labels
        values = _points(series, "val") or _points(series, "yVal")
        name = " ".join(value.text or "" for value in series.iterfind("{*}tx//{*}v"))
        lines.append(table_row([name, *(value for value, _ in zip_longest(values, labels, fillvalue=""))]))
    return "\n".join(lines)


def _points(series: Any, axis: str) -> list[str]:
    """Labels may have levels, such as a year over its quarters. An outer one stands only at its first point."""
    inner, *outer = series.findall(f"{{*}}{axis}//{{*}}lvl") or series.findall(f"{{*}}{axis}") or [None]
    if inner is None:
        return []
    points = _points_by_place(inner)
    count = min(max(points, default=-1) + 1, 10 * len(points) + 100)
    texts = [points.get(place, "") for place in range(count)]
    for level in map(_points_by_place, outer):
        label = ""
        for place, text in enumerate(texts):
            label = level.get(place, label)
            texts[place] = f"{label} {text}"
    return texts


def _points_by_place(element: Any) -> dict[int, str]:
    """An empty point is left out of the file. Numbers and dates are given as the chart shows them."""
    number_format = element.findtext(".//{*}formatCode")
    points = {}
    for point in element.iter("{*}pt"):
        text = point.findtext("{*}v", "")
        if number_format:
            with suppress(ValueError):
                text = shown(as_meant(float(text), number_format), number_format)
        points[int(point.get("idx"))] = text
    return points
