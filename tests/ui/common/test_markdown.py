"""A reply shows as it was written, and never as live HTML."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replies import AS_TYPED
from ui.common.markdown.maths import DELIMITERS
from ui.common.markdown.rendering import rendered
from ui.common.markdown.times import Clip, Clips

DISPLAY, INLINE, END = DELIMITERS
OUR_TAGS = "div p br hr span a strong em s code pre button ul ol li input blockquote sup table thead tbody tr th td"
OUR_ATTRIBUTES = {"class", "dir", "href", "title", "target", "rel", "aria-label", "start", "value", "style", "tabindex"}
OUR_ATTRIBUTES |= {"type", "checked", "disabled"}


class Page(HTMLParser):
    """What a browser would make of a reply."""

    def __init__(self, reply, **options):
        super().__init__()
        self.text, self.elements, self._open = "", [], []
        self.feed(rendered(reply, **options).replace("\n\n", ""))
        assert not self._open
        self.formulas = [source.strip() for source in re.findall(f"[{DISPLAY}{INLINE}](.*?){END}", self.text, re.S)]

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "attributes": dict(attributes), "text": ""})
        if tag not in ("br", "hr", "input"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, text):
        self.text += text
        for element in self._open:
            element["text"] += text

    def texts(self, tag):
        return [element["text"] for element in self.elements if element["tag"] == tag]

    def attributes(self, tag, name):
        return [element["attributes"].get(name) for element in self.elements if element["tag"] == tag]


@pytest.mark.parametrize("reply", AS_TYPED)
def test_what_is_no_markup_shows_as_typed(reply):
    page = Page(reply)
    assert (page.text, [element["tag"] for element in page.elements]) == (reply, ["div", "p"])


@pytest.mark.parametrize(
    ("reply", "formulas"),
    [
        ("$ x^2 $ and $ a + b $", ["x^2", "a + b"]),
        ("其中$x$是", ["x"]),
        ("$ F = ma $, $ PV = nRT $ and $ speed = way / time $", ["F = ma", "PV = nRT", "speed = way / time"]),
        (r"$\mu$F, $f'(x)$, $(a, b)$, $[0, 1]$ and $$ab + cd$$", [r"\mu", "f'(x)", "(a, b)", "[0, 1]", "ab + cd"]),
        (r"$5 \text{ cm}$, $5$, $2x + 1$", [r"5 \text{ cm}", "5", "2x + 1"]),
        ("the $n$th, for $5 and $a_1 * b_1 * c$", ["n", "a_1 * b_1 * c"]),
        (r"\(a<b\) \[c\] $$d$$", ["a<b", "c", "d"]),
        ("> $$\n> a\n> + b\n> $$", ["a\n+ b"]),
        ("So:\n$$\na\n- b\n$$\nDone.", ["a\n- b"]),
        ("So: $$\na\n- b\n$$, and\n\n$$\nc\n$$", ["a\n- b", "c"]),
        ("One\ntwo $$\na\n$$\n\nthree\n\n$$\nc\n$$", ["a", "c"]),
        ("1. Step\n   \\[\n   a\n   =\n   b\n   \\]", ["a\n=\nb"]),
        ("\\begin{align}\na \\\\ b\n\\end{align}", ["\\begin{align}\na \\\\ b\n\\end{align}"]),
        ("```math\na\n```", ["a"]),
        ("| a | b |\n|-|-|\n| $|x|$ | $5 |", ["|x|"]),
        ("`$x$` and\n```\n$$y$$\n```\n$a{$", []),
    ],
)
def test_formulas_are_found(reply, formulas):
    assert Page(reply).formulas == formulas


@pytest.mark.parametrize(
    ("reply", "tag", "texts"),
    [
        ("**注意：**请", "strong", ["注意："]),
        ("这是**“重点”**内容，**另一个**。", "strong", ["“重点”", "另一个"]),
        ('**"안녕"**이', "strong", ['"안녕"']),
        ("un**believ**able, __Bold__, **2*3**", "strong", ["believ", "Bold", "2*3"]),
        ("*a* _b_", "em", ["a", "b"]),
        ('(*a*), "*b c*", *Done.* *d*: **_e_** *"f"*', "em", ["a", "b c", "Done.", "d", "e", '"f"']),
        ("*注意*：见 *这里*，*好*吗", "em", ["注意", "这里", "好"]),
        ("**1) a** (**b**) **/api** **.env**", "strong", ["1) a", "b", "/api", ".env"]),
        ("**c**/**d** **$5**", "strong", ["c", "d", "$5"]),
        ("共**3**个，**总价**5元", "strong", ["3", "总价"]),
        ("~~gone~~ 原价~~100~~元", "s", ["gone", "100"]),
        (r"\*a\* snake\_case \$5 and \$6 \`b\`", "p", ["*a* snake_case $5 and $6 `b`"]),
        ("1986\\. A year\n\\# One", "p", ["1986. A year\n# One"]),
        ("make \\\nall", "p", ["make \\\nall"]),
        ("见https://example.com了解更多", "a", ["https://example.com"]),
        ("见https://example.com/中文，ada@example.com联系", "a", ["https://example.com/中文", "ada@example.com"]),
        ("见https://example.com/a_b_，然后", "a", ["https://example.com/a_b_"]),
        ("<https://example.com/%20> www.example.com。ada@example.com", "a",
         ["https://example.com/%20", "www.example.com", "ada@example.com"]),
        ("![](https://example.com/a.png)", "a", ["https://example.com/a.png"]),
        ("[a][1]\n\n[1]: https://example.com", "a", ["a", "https://example.com"]),
        ("A[^x].\n\n[^x]: One.\n\n[^y]: Unused.", "sup", ["x", "x", "y"]),
        ("| a | b |\n|-|-|\n| `a\\|b` | c<br>d |\n| `x|y` | e | f |", "td", ["a|b", "c\nd", "x|y", "e | f"]),
        ("```go\nif a {\n\tb()\n}\n\n```", "code", ["if a {\n\tb()\n}\n\n"]),
        ("- a\n  ```\n  \tb\n  ```", "code", ["\tb\n"]),
    ],
)  # fmt: skip
def test_markup_is_shown_as_on_github(reply, tag, texts):
    assert Page(reply).texts(tag) == texts


def test_lists_keep_their_ticks_and_numbers():
    assert Page("- [x] done\n- [ ] not").attributes("input", "checked") == ["", None]
    assert Page("5. a\n7. b").attributes("li", "value") == [None, "7"]
    assert Page("1. a\n1. b").attributes("li", "value") == [None, None]


def test_a_plus_stays_a_plus():
    assert Page("- old\n+ new").attributes("ul", "class") == [None, "plus"]


def test_code_has_its_language_and_colours():
    page = Page("```python\ndef f(): pass\n```")
    assert page.texts("span")[:2] == ["python", "def"] and "code-keyword" in page.attributes("span", "class")


def test_only_times_in_the_clip_can_be_clicked():
    page = Page("At 0:11 it takes 5 seconds, not at `0:05` or 14:30.", clips=Clips((Clip("a.mp4", "abc", 20),)))
    assert page.attributes("button", "value") == ['{"clip": "abc", "seconds": 11.0}']


MARKUP = ["*", "**", "_", "__", "~", "~~", "`", "```", "$", "$$", "\\(", "\\)", "\\[", "\\]", "\\", "|", "|-|-|", "#"]
MARKUP += [
    "\n",
    "\n\n",
    " ",
    "    ",
    "\t",
    "- ",
    "> ",
    "=",
    "[",
    "]",
    "(",
    ")",
    "!",
    "[^",
    "]: ",
    "<",
    ">",
    "&",
    "{",
    "}",
]
WORDS = ["qa", "Qb", "字", "é", "שם", "😀"]


@given(st.lists(st.sampled_from(MARKUP + WORDS * 3), max_size=40))
def test_outside_markup_every_character_is_on_the_page(parts):
    reply = "".join(parts)
    assert re.findall("|".join(WORDS), Page(reply).text) == re.findall("|".join(WORDS), reply)


def written(*forms):
    """Fills each form's places with names, numbers and Chinese words."""
    fillings = {
        "n": st.sampled_from(["a", "x", "src", "name", "my_file", "Users"]),
        "N": st.sampled_from(["A", "HOME", "MY_DIR"]),
        "d": st.sampled_from(["1", "5", "20", "3.5"]),
        "c": st.sampled_from(["长", "苹果", "单价"]),
    }

    def filled(form):
        pieces = re.split(r"%(\w)", form)
        return st.tuples(*(fillings[piece] if at % 2 else st.just(piece) for at, piece in enumerate(pieces)))

    return st.sampled_from(forms).flatmap(filled).map("".join)


CODE = written(
    *("COUNT(*)", "SELECT * FROM %n", "%n.*", "f(*%n, **%n)", "f(**%n)**%d", "%n*%n", "%n**%n", "%d**%d", "(%d+%d)*%d"),
    *("int *%n", "char* %n", "void **%n", "/* %n */", "%n *= %d", "__%N__", "__init__", "%n[*]", "*/%d * * * *"),
    *(r"\d+\.\d+", r"\(\d+\)", r"^.*%n.*$", r"[a-z]*\*", r"\\n", "____", "138****%d", "%d~~%d"),
    *("${%N}/${%N}", "${%N}${%N}", "$%N/$%N", "$%N:$%N", "$(%n)/$(%n)", '"$@"', "$?", "$%n->$%n", "$A$%d", '$("%n")'),
)
PATHS = written(
    *(r"C:\%n\.%n", r"\\%n\%n", r"C:\%n\*", r"C:\_%n\$%N", r".\%n\[%n]", r"%n\*.txt", "D:\\%n\\", r"..\..\%n"),
    *("~/.%n/__pycache__", "/%n/_%n/%n_/"),
)
GLOBS = written("**/*.%n", "*.%n", "%n/**/%n", "%n/*", "**/%n/**", "*.*", "*_%n.go", "%n_*", "%n/*/*.%n", "*%n*.py")
PRICES = written("$%d", "$%d-$%d", "US$%d", "$ %d", "$%d/%n", "($%d)", "($$)", "$%d*", "%d*$%d")
CHINESE = written("%c%d元*%d个", "%c*%c*%c", "%c$%d", "%c：____。", "%d*%d=%d%c", "%c(*)")


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.sampled_from([" and ", ", ", "; then "]), CODE | PATHS | GLOBS | PRICES | CHINESE)))
def test_code_paths_globs_prices_and_chinese_show_as_typed(phrases):
    reply = "See" + "".join(joint + phrase for joint, phrase in phrases)
    assert Page(reply).text == reply


HOSTILE = [
    "<img src=x onerror=a()>",
    "<script>",
    '"',
    "https://e.com/",
    "javascript:a",
    "![a](",
    "[a](",
    "<br>",
    INLINE,
]


@given(st.lists(st.sampled_from(MARKUP + HOSTILE * 3), max_size=30), st.booleans())
def test_no_reply_becomes_live_html(parts, growing):
    for element in Page("".join(parts), growing=growing).elements:
        assert element["tag"] in OUR_TAGS.split() or re.fullmatch(r"h\d", element["tag"])
        assert set(element["attributes"]) <= OUR_ATTRIBUTES
        assert element["attributes"].get("href", "https://").startswith(("https://", "mailto:"))


@given(st.text(st.sampled_from("ab \t\n<&%'\"#$"), max_size=40), st.sampled_from(["", "python", "console", "yaml"]))
def test_code_is_exact(code, language):
    assert Page(f"```{language}\n{code}\n```").texts("code") == [f"{code}\n"]


@pytest.mark.parametrize(
    "reply",
    [
        r"So $a^2 + \frac{b}{c}$ and \(d\) and $$e = f$$ and $ g $ hold.",
        "So:\n\n$$\na\n- b\n$$\n\nand\n\\[\nc\n\\]\nDone.",
        "Here:\n```python\nx = 1\n```\nDone.",
        "Here:\n\n| a | b |\n|---|---|\n| c | d |\n\nDone.",
        "Items\n- one\n- two",
        "So:\n\\begin{align*}\na &= b \\\\\nc &= d\n\\end{align*}\nDone.",
        "**Bold**, *slanted*, ***both***, 2*3 and **注意：**请.",
    ],
)
def test_half_streamed_markup_does_not_flicker(reply):
    """What has been shown stays: each stage begins with the one before, and none shows raw markup."""
    stages = [re.sub(r"\s", "", Page(reply[:end], growing=True).text) for end in range(len(reply) + 1)]
    whole = re.sub(r"\s", "", Page(reply).text)
    assert all(whole.startswith(stage) for stage in stages)
    assert stages == sorted(stages, key=len) and stages[-1] == whole


def test_only_long_cells_wrap():
    page = Page("| a | b |\n|-|-|\n| New York | A sentence of some length |")
    assert page.attributes("td", "class") == [None, "long"]


def test_a_price_is_not_held_back():
    assert Page("It costs $5 or so", growing=True).text == "It costs $5 or so"


@pytest.mark.parametrize("definition", ["http://a.example/" + "x" * 8000, 'http://a.example "' + "x" * 8000 + '"'])
def test_a_long_definition_is_not_written_out_for_each_use(definition):
    assert len(rendered(f"[a]: {definition}\n\n" + "[a] " * 2000)) < 1_000_000
