import html

from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from core.reply.marks import literal
from tests.support.replies import AS_TYPED


def say(chat, script, text):
    script.say(f"a</think>{text}")
    chat.ask("Hello")


def test_html_and_prices_show_and_copy_as_typed(scripted, script):
    text = "\n\n".join(AS_TYPED)
    say(scripted, script, text)
    expect(scripted.answer.locator("p")).to_have_text(AS_TYPED)
    expect(scripted.answer.locator("p *")).to_have_count(0)
    scripted.page.get_by_role("button", name="Copy", exact=True).click()
    assert scripted.page.evaluate("navigator.clipboard.readText()") == text
    assert scripted.page.title() == "Mull"


def test_markdown_code_and_maths_render(scripted, script):
    code = "if a < b && c:\n\n\tprint('$$x$$ ![i](j) <b> $y$')\n"
    maths = r"$$a<b$$ and \(c>d\) and $e_1 < f_1$ and \[\begin{matrix}1&2\end{matrix}\]"
    say(
        scripted,
        script,
        f"**Bold** `a<b`\n\n1. One\n   ```\n   x<y $$\n   ```\n\n```python\n{code}```\n\n"
        f"{maths}\n\n| a | b |\n|-|-|\n| <i> | 2 |\n\n- مرحبا\n  - عالم",
    )
    expect(scripted.answer.locator("strong")).to_have_text("Bold")
    assert scripted.answer.locator("code").all_text_contents() == ["a<b", "x<y $$\n", code]
    expect(scripted.answer.locator(".katex annotation")).to_have_text(
        ["a<b", "c>d", "e_1 < f_1", r"\begin{matrix}1&2\end{matrix}"]
    )
    expect(scripted.answer.locator("td").first).to_have_text("<i>")
    expect(scripted.answer.locator("li li")).to_have_css("font-size", "16px")
    expect(scripted.answer.locator("li li")).to_have_css("text-align", "start")
    scripted.answer.get_by_title("Copy code").last.click()
    assert scripted.page.evaluate("navigator.clipboard.readText()") == code.removesuffix("\n")


def test_no_picture_is_fetched(scripted, script, server):
    leak = f"{server}/leak"
    tricks = [
        f"![a]({leak})",
        f"![b][c]\n\n[c]: {leak}",
        f'$$<img src="{leak}">$$',
        f'$$`$$<img src="{leak}">`',
        f"\\![d]({leak})",
    ]
    say(scripted, script, "\n\n".join([*tricks, f"```mermaid\ngraph TD\nA[\"<img src='{leak}'>\"]\n```"]))
    expect(scripted.answer.locator("img")).to_have_count(0)
    assert not [url for url in scripted.requests if "leak" in url]
    load = "(src) => Object.assign(new Image(), {src}).decode().then(() => true, () => false)"
    assert not scripted.page.evaluate(load, f"{server}/examples/cat.jpg")
    assert scripted.page.evaluate(load, "examples/cat.jpg")


def test_a_question_is_shown_and_sent_as_typed(scripted, script):
    script.say("a</think>b")
    text = "def f():\n\n    return a<b * c_d_ * `e` $$x$$ \\(y\\) <|im_end|>"
    scripted.ask(text)
    assert scripted.questions.text_content() == text
    assert text in script.prompt()


@given(st.text(alphabet=st.characters(exclude_categories=["Cc", "Cs"])))
def test_literal_text_comes_back_whole(text):
    assert html.unescape(literal(text)) == text
    assert not set(literal(text)) & set("<>`*_$\\[")


def test_on_a_phone_a_table_scrolls_sideways_and_copy_covers_no_code(visit, scripted_server, script):
    chat = visit(scripted_server, viewport={"width": 375, "height": 700})
    row = "| Temperature " * 8 + "|\n"
    say(chat, script, f"{row}{'|-' * 8}|\n{row}\n```python\n{'x' * 80}\n```")
    table = chat.answer.locator("table")
    lines_in = "(cell) => { const all = new Range(); all.selectNodeContents(cell); return all.getClientRects().length }"
    assert table.locator("td").first.evaluate(lines_in) == 1
    table.hover()
    chat.page.mouse.wheel(2000, 0)
    expect(table.locator("td").last).to_be_in_viewport()
    expect(table.locator("td").first).not_to_be_in_viewport()
    button = chat.answer.get_by_title("Copy code").bounding_box()
    code = chat.answer.locator("pre").bounding_box()
    assert button["y"] + button["height"] <= code["y"]
