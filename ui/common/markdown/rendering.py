"""Put the parser together, and hand its HTML to the page. Prompts and the clipboard get the text as it was written."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin

from ui.common.gradio_insides import unchanged_by_chatbot
from ui.common.markdown.blocks import code_plugin, tables_plugin
from ui.common.markdown.checks import Marked, checks_plugin, put_in
from ui.common.markdown.inline import emphasis_plugin, links_plugin, literals_plugin
from ui.common.markdown.maths import DELIMITERS, growing_plugin, maths_plugin, without_half_markup
from ui.common.markdown.times import Clips, times_plugin

_NO_CLIPS = Clips()


def rendered(text: str, clips: Clips = _NO_CLIPS, *, growing: bool = False, marks: tuple[Marked, ...] = ()) -> str:
    """Returns finished HTML, with each block on a line of its own, so that the page redraws only those that change.

    While the text is `growing`, markup that is only half there is held back.
    """
    return _render(without_half_markup(text), clips, growing=True) if growing else _settled(text, clips, marks)


def _render(text: str, clips: Clips, marks: tuple[Marked, ...] = (), growing: bool = False) -> str:
    env = {"clips": clips, "growing": growing, "marks": marks}
    tokens = _PARSER.parse(re.sub(f"[{DELIMITERS}]", "\ufffd", text), env)
    blocks = (_PARSER.renderer.render(block, _PARSER.options, env).strip() for block in _blocks(tokens))
    blocks = (put_in(block, marks, "plain") for block in blocks)
    return "\n\n".join(f'<div class="written" dir="auto">{unchanged_by_chatbot(block)}</div>' for block in blocks)


_settled = lru_cache(2048)(_render)


def _blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    start = depth = 0
    for end, token in enumerate(tokens, 1):
        depth += token.nesting
        if depth == 0:
            yield tokens[start:end]
            start = end


def _keep_item_numbers(state: Any) -> None:
    """A list that goes 5, 7 shows so. One that repeats its first number is counted up, as its writer expects."""
    first_numbers = []
    for token in state.tokens:
        if token.type == "ordered_list_open":
            first_numbers.append(token.attrs.get("start", 1))
        elif token.type == "ordered_list_close":
            first_numbers.pop()
        elif token.type == "list_item_open" and token.info and int(token.info) != first_numbers[-1]:
            token.attrs["value"] = int(token.info)


def _footnotes_plugin(parser: MarkdownIt) -> None:
    """A footnote stays where it was written, under its own label, so one that nothing refers to is not lost."""

    def reference(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
        return f'<sup class="footnote-ref">{html.escape(tokens[index].meta["label"])}</sup>'

    def note(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
        return f'<div class="footnote"><sup>{html.escape(tokens[index].meta["label"])}</sup><div>'

    parser.use(footnote_plugin, inline=False, move_to_end=False)
    parser.add_render_rule("footnote_ref", reference)
    parser.add_render_rule("footnote_reference_open", note)
    parser.add_render_rule("footnote_reference_close", lambda *_: "</div></div>")


def _parser() -> MarkdownIt:
    options = {"html": False, "breaks": True, "tasklists": True, "alerts": True, "inline_definitions": True}
    parser = MarkdownIt("js-default", options).disable(["entity", "image"])  # a picture would be an outside request
    plugins = (
        code_plugin,
        emphasis_plugin,
        links_plugin,
        literals_plugin,
        maths_plugin,
        tables_plugin,
        _footnotes_plugin,
        growing_plugin,
        times_plugin,
        checks_plugin,
    )
    for plugin in plugins:
        parser.use(plugin)
    parser.core.ruler.push("item_numbers", _keep_item_numbers)
    return parser


_PARSER = _parser()
