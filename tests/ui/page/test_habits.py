"""Settings for each chat, pins, the theme, and taking tables and drawings out of a reply."""

from playwright.sync_api import expect

from core.system.preferences import read_preferences
from tests.support.hub import Handler, http_server
from tests.support.servers import eventually

TABLE = '| Item | Sum |\n|---|---|\n| "a", b | -5 |\n| =1+1 | $x^2$ |'
AS_CSV = 'Item,Sum\r\n"""a"", b",-5\r\n\'=1+1,x^2\r\n'


def test_each_chat_keeps_its_settings_and_its_pin_and_the_browser_its_theme(scripted, script):
    page, system = scripted.page, scripted.page.get_by_label("System prompt", exact=True)
    script.say("a</think>b")
    page.get_by_role("button", name="Settings").press("Enter")
    expect(system).to_be_focused()
    page.keyboard.insert_text("Be a pirate.")
    eventually(lambda: read_preferences().people)
    page.get_by_label("Keep for new chats").uncheck()
    eventually(lambda: not read_preferences().people[""].settings)
    scripted.ask("Of the pirate")
    page.get_by_label("number input for Top-k").fill("7")
    scripted.choose("Long")
    scripted.ask("Again")
    page.get_by_role("button", name="New chat").click()
    expect(system).to_have_value("")
    expect(page.get_by_label("number input for Top-k")).not_to_have_value("7")
    scripted.ask("Of nobody")
    assert "pirate" not in script.prompt()

    page.get_by_label("Options for Of the pirate").click()
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.locator("#chats .list h3").first).to_have_text("Pinned")
    page.locator("#chats .row a").first.click()
    expect(system).to_have_value("Be a pirate.")
    page.get_by_label("Theme").select_option("Dark")
    page.reload()
    expect(page.locator("body")).to_contain_class("dark")
    expect(page.get_by_role("radio", name="Long")).to_be_checked()
    scripted.ask("Once more")
    assert script.prompt().startswith("<|im_start|>system\nBe a pirate.")
    page.get_by_label("Options for Of the pirate").click()
    page.get_by_role("button", name="Unpin").click()
    expect(page.locator("#chats .list h3").first).to_have_text("Today")
    page.emulate_media(color_scheme="dark")
    page.get_by_label("Theme").select_option("Light")
    expect(page.locator("body")).not_to_contain_class("dark")


def test_a_table_is_copied_and_saved_and_previews_reach_nothing(scripted, script, scripted_server):
    reached = []

    class Elsewhere(Handler):
        def handle(self):
            reached.append(self.client_address)  # even a connection that asks for nothing

    with http_server(Elsewhere) as elsewhere:
        html = (
            f"<link rel=preconnect href={elsewhere}><meta http-equiv=refresh content='0;{elsewhere}'>"
            f"<style>@import '{elsewhere}/a'; h1 {{ color: red }}</style><h1>Title</h1><a href={elsewhere}>Go</a>"
            f"<img src={scripted_server}/favicon.ico><iframe src={elsewhere}></iframe>"
            f"<script>document.write('Ran'); fetch('{elsewhere}')</script>"
        )
        blocks = {
            "html": html,
            "xml": f'<svg width="90" height="90"><image href="{elsewhere}/b"/><text y="20">Drawn</text></svg>',
            "mermaid": f'graph LR\nA["<img src={elsewhere}/c>"] --> Target',
            "Mermaid": "graph LR\nA -->",
        }
        script.say(f"a</think>{TABLE}\n\n" + "".join(f"```{kind}\n{code}\n```\n" for kind, code in blocks.items()))
        page, frame = scripted.page, scripted.page.frame_locator("dialog iframe")
        scripted.ask("Hello")
        page.get_by_role("button", name="Copy table").click()
        assert eventually(lambda: page.evaluate("navigator.clipboard.readText()")) == AS_CSV
        with page.expect_download() as download:
            page.get_by_role("button", name="Save as CSV").click()
        assert download.value.path().read_bytes().decode("utf-8-sig") == AS_CSV

        def preview(number):
            page.keyboard.press("Escape")
            page.get_by_role("button", name="Preview").nth(number).click()

        preview(0)
        expect(frame.locator("h1")).to_have_css("color", "rgb(255, 0, 0)")
        assert frame.locator("body").evaluate("(body) => body.firstElementChild.tagName") == "H1"  # a grid's first cell
        frame.get_by_text("Go").click()
        assert "Ran" not in frame.locator("body").inner_text()
        assert frame.locator("img").evaluate("(image) => image.naturalWidth") == 0
        expect(page.locator("dialog.previewing")).to_contain_text("Its scripts do not run here")
        page.get_by_role("button", name="Close").click()
        preview(1)
        expect(frame.get_by_text("Drawn")).to_be_visible()
        preview(2)
        expect(frame.get_by_text("Target")).to_be_visible()
        preview(3)
        expect(page.locator("dialog.previewing .problem")).to_contain_text("Parse error")
    assert not reached
