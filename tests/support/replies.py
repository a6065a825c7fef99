"""Replies to read, to show and to bind."""

from core import Choices, Sampling, Structure, Thinking
from core.reply.reader import ReplyReader, StopStrings
from core.reply.reasoning import ReasoningParser
from tests.support.toy import asking

AS_TYPED = [
    "3~5天，7~10天",
    "~5 to ~10",
    "2*3*4 and a*b*c and (1+2)*(3+4)*5",
    "x**2 + y**2",
    "src/*.py and lib/*.js",
    "__init__.py and __name__ == '__main__'",
    "Use List<String> and <your name>.",
    "if a<b and c>d then <title> ends",
    'Try <b>bold</b> or <img src="x.png" onerror="document.title=1"> &amp; more<br>',
    '<div style="position:fixed"><input><button class="retry">x</button></div>',
    "It costs $5 and $6, or $7-$8.",
    "$ 5 and $ 6, or 5 $ and 6 $.",
    "价格$5，折后$3，或20$",
    "From $5 to $10 (US$), or between $10 and 20$.",
    "A budget ($$) place and a fancy ($$$) one, rated $, $$ or $$$.",
    "Set $HOME/$USER and $PATH:$HOME",
    "A thought ends with </think> and <think> starts one",
    "A lone ` tick and <i>this</i>",
    "<!-- a comment --> <script>document.title=1</script>",
    "Run setup.py, match [^a-z], and see [this](javascript:alert(1)) or [that](export/a.md)",
    "%%%LATEX_BLOCK_0%%% is 100%",
    "苹果5元*3个，香蕉2元*4个",
    "COUNT(*) and SUM(*)",
    "**/*.py and **/*.js",
    r"C:\Users\me\.ssh and \\server\share",
    "${A}/${B}",
    "* * * * * backup.sh",
    "* 2 * * 1",
]


def reader_of(thinking, stops=(), **options):
    return ReplyReader(ReasoningParser(thinking=thinking), StopStrings(stops), **options)


DIGIT = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["n"]}


PAINT_SCHEMA = {
    "type": "object",
    "properties": {"shade": {"enum": ["red", "blue"]}, "wet": {"type": "boolean"}, "coats": {"$ref": "#/$defs/digit"}},
    "required": ["shade", "coats"],
    "$defs": {"digit": DIGIT},
}


PAINT = {"type": "function", "function": {"name": "paint", "parameters": PAINT_SCHEMA}}


WILD = {"sampling": Sampling(temperature=8, top_k=0, top_p=1, seed=1), "choices": Choices(n=16)}


def wild_replies(engine, tools=(), **structure):
    request = asking(
        "Hello", thinking=Thinking(reasoning_budget_tokens=6), tools=tools, structure=Structure(**structure), **WILD
    )
    return [stream.result() for stream in engine.streams(request)]
