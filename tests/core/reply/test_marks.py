"""Boxes, points and times in an answer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.reply.marks import Mark, find_marks, find_times, marks_to_draw, picture_meant, seconds_of

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("answer", "marks"),
    [
        ("It is at [100, 200, 500, 800].", [("", 200, 200, 1000, 800)]),
        ("<|box_start|>(100,200),(500,800)<|box_end|>", [("", 200, 200, 1000, 800)]),
        ("{'label': 'a', 'bbox_2d': [500, 800, 100, 1020]}", [("a", 200, 800, 1000, 1000)]),
        ('[{"point_2d": [10, 20]}, {"point_2d": [1, 2], "label": "b"}, {"bbox_2d": [1, 2',
         [("", 20, 20, 20, 20), ("b", 2, 2, 2, 2)]),
        ("Sort [1, 2, 3, 4], x[10, 20, 30, 40], [1990, 2000, 2010, 2020] and [5, 6].", []),
    ],
)  # fmt: skip
def test_marks_land_on_the_original(answer, marks):
    assert [(mark.label, *mark.pixels(2000, 1000)) for mark in find_marks(answer)] == marks


_sides = st.lists(st.integers(0, 1000), min_size=2, max_size=2).map(sorted)
_labels = st.text(st.characters(codec="utf-8", exclude_characters="{}[]()"), max_size=20)


@given(st.lists(st.tuples(_labels, _sides, _sides), max_size=5), st.sampled_from([None, 2]), st.booleans())
def test_any_json_of_boxes_is_read_whole(boxes, indent, label_first):
    items = [[("bbox_2d", [x[0], y[0], x[1], y[1]]), ("label", label)] for label, x, y in boxes]
    answer = json.dumps([dict(item[:: -1 if label_first else 1]) for item in items], indent=indent)
    assert find_marks(answer) == [
        Mark(label, x[0] / 1000, y[0] / 1000, x[1] / 1000, y[1] / 1000) for label, x, y in boxes
    ]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("At 1:05, 00:02.5 and 1:00:00.", [65, 2.5, 3600]),
        ("From 3 to 7.5 seconds, then 9s and 10-12 s.", [3, 7.5, 9, 10, 12]),
        ("在第12秒", [12]),
        ("At 3:30 pm, 16:9, 3 sheep, http://a/1:20, v1.2s", []),
        ("It takes 5 seconds, lasts around 0:30, and waits between 3 and 4 s.", []),
        ("The clip is 9 seconds. At the end, 2 seconds later, it spins for about 3 s. 持续了5秒", []),
        ("It falls at the 4 second mark, for 2 seconds (6s).", [4, 6]),
    ],
)
def test_times(text, seconds):
    assert [seconds_of(time[0]) for time in find_times(text)] == seconds


@pytest.mark.parametrize(
    ("question", "answer", "drawn"),
    [
        ("Give me four numbers.", "[10, 20, 300, 400]", 0),
        ("Where is the cat?", "[10, 20, 300, 400]", 1),
        ("And the cat?", "Its box is [10, 20, 300, 400].", 1),
        ("And the cat?", '{"point_2d": [10, 20]}', 1),
    ],
)
def test_a_list_stays_a_list(question, answer, drawn):
    assert len(marks_to_draw(question, answer, 1000)) == drawn


@pytest.mark.parametrize(
    ("question", "just_sent", "index"),
    [
        ("Find the cat.", 0, 2),
        ("Find the cat in the first picture.", 0, 0),
        ("Find the cat in the first picture.", 2, 1),
        ("In Image 2, where is it?", 1, 1),
        ("In the 2nd photo?", 0, 1),
        ("框出第一张图里的猫", 0, 0),
        ("Look at b.png", 0, 1),
        ("In picture 9?", 0, 2),
    ],
)
def test_boxes_go_on_the_picture_that_was_meant(question, just_sent, index):
    assert picture_meant(question, "", ["a.png", "b.png", "c.png"], just_sent) == index
