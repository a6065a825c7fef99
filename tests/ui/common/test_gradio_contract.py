"""What the server takes from Gradio's insides. The page's side is in `tests/ui/page/test_gradio_contract.py`."""

import ast
import logging
import tomllib

import gradio as gr

from core.system.paths import ASSETS
from tests.support.toy import MEDIA
from tests.support.visitor import Visitor
from ui.common import gradio_insides as insides

ROOT = ASSETS.parent
DOCUMENTED = {"gradio", "gradio.components", "gradio.events"}


def test_gradio_is_pinned_to_the_minor_version_that_is_tested():
    major, minor, _ = gr.__version__.split(".")
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"gradio>={major}.{minor},<{major}.{int(minor) + 1}" in dependencies


def test_no_other_module_or_script_knows_gradios_insides():
    for path in set((ROOT / "ui").rglob("*.py")) - {ROOT / "ui/common/gradio_insides.py"}:
        text = path.read_text("utf-8")
        nodes = list(ast.walk(ast.parse(text)))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
        assert {name for name in imported if name.startswith("gradio")} <= DOCUMENTED, path
        assert "gradio_api" not in text and "._queue" not in text, path
    for path in set(ASSETS.rglob("*.js")) - {ASSETS / "page/modules/gradio.js"}:
        text = path.read_text("utf-8")
        assert [word for word in ("gradio_api", "#message ", "data-testid", "FileData") if word in text] == [], path


def test_the_queue_still_has_the_waits_that_the_server_lengthens():
    blocks = gr.Blocks().queue()
    before = dict(vars(blocks._queue))
    insides.slow_down_polling(blocks)
    assert vars(blocks._queue).keys() == before.keys() and blocks._queue.sleep_when_free == insides.QUEUE_POLL_SECONDS


def test_the_heartbeat_is_still_a_key_of_the_config(server):
    with gr.Blocks() as plain:
        gr.State()
    assert plain.get_config_file()["connect_heartbeat"] is True
    assert Visitor(server).get("/config").json()["connect_heartbeat"] is False


def test_an_upload_lies_under_its_digest_and_is_served(server):
    visitor = Visitor(server)
    path = visitor.upload(MEDIA / "red-top.png")
    *_, digest, name = path.split("/")
    assert (len(digest), name) == (64, "red-top.png") and path.startswith(str(insides.upload_folder()))
    assert visitor.get(insides.FILE_PREFIX + path).content == (MEDIA / "red-top.png").read_bytes()


def test_a_failed_event_is_logged_without_its_message(server, caplog, capfd):
    with caplog.at_level(logging.ERROR, "mull"):
        failed = Visitor(server).event("look", None, None, event_data={"search": "", "most": "a" + "secret"})
    assert not failed["success"] and "An event of the page failed" in caplog.text
    assert "asecret" not in caplog.text + "".join(capfd.readouterr())


def test_gradio_serves_mermaid_as_a_module_of_its_own(server):
    assert "as default}" in Visitor(server).get(f"/{insides.mermaid_address()}").text
