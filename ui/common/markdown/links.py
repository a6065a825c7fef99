"""Links lead to the web or to mail, open in a tab of their own, and show their address as it was written."""

import html
import re
from collections.abc import Sequence
from typing import Any

import regex
from linkify_it import LinkifyIt
from markdown_it import MarkdownIt
from markdown_it.token import Token

from ui.common.markdown.emphasis import UNSPACED_LETTER

_ENDS_AN_ADDRESS = regex.compile(rf"[，。、；：！？（）【】《》「」『』“”‘’…،؛؟]|(?<=[A-Za-z0-9])[{UNSPACED_LETTER}]")
_OUTSIDE = re.compile(r"https?://|mailto:", re.IGNORECASE)
_NEW_TAB = 'target="_blank" rel="noopener noreferrer"'
_LONGEST_ADDRESS = 2000
_LONGEST_TITLE = 200


class _Addresses(LinkifyIt):  # type: ignore[misc]
    """Ends an address at other scripts' punctuation, and where Chinese or Thai runs on. `setup.py` is no address."""

    def __init__(self) -> None:
        super().__init__(options={"fuzzy_link": False})
        www = re.compile(r"^[a-z0-9-]+(?:\.[a-z0-9-]+)+(?:/[\w./?=&%#~+-]*[\w/])?", re.IGNORECASE | re.ASCII)
        self.add("www.", {"validate": www, "normalize": lambda _, match: setattr(match, "url", f"http://{match.url}")})

    def match(self, text: str) -> Any:
        return super().match(_ENDS_AN_ADDRESS.sub(" ", text))

    def test(self, text: str) -> Any:
        return super().test(_ENDS_AN_ADDRESS.sub(" ", text))

    def match_at_start(self, text: str) -> Any:
        return super().match_at_start(_ENDS_AN_ADDRESS.sub(" ", text[:_LONGEST_ADDRESS]))


def _link(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    """A link without a label shows its address."""
    address = html.escape(str(tokens[index].attrs["href"]))
    title = html.escape(str(tokens[index].attrs.get("title", ""))[:_LONGEST_TITLE]) or address
    label = address if tokens[index + 1].type == "link_close" else ""
    return f'<a href="{address}" title="{title}" {_NEW_TAB}>{label}'


def _definition(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    """Models list their sources as `[1]: address`, which CommonMark would hide."""
    label, address, title = (html.escape(tokens[index].meta[name]) for name in ("label", "url", "title"))
    return f'<p>[{label}]: <a href="{address}" {_NEW_TAB}>{address}</a> {title}</p>'


def links_plugin(parser: MarkdownIt) -> None:
    parser.options["linkify"] = True
    parser.linkify = _Addresses()
    parser.validateLink = lambda url: bool(_OUTSIDE.match(url)) and len(url) <= _LONGEST_ADDRESS  # type: ignore[method-assign]
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("definition", _definition)
