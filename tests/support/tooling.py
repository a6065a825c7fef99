"""What the tests of tools have in common."""

import json
import sys
from pathlib import Path

from tests.support.calling import xml_call

SERVER = str(Path(__file__).parent / "mcp_server.py")


def entry(log, **more):
    return {"command": sys.executable, "args": [SERVER, str(log)], **more}


def write_config(path, **servers):
    path.write_text(json.dumps({"mcpServers": servers}))
    return path


def counted(log):
    return log.read_text().split() if log.exists() else []


def calling(name, **arguments):
    """A step of the scripted model."""
    return f"I will call.\n</think>\n\n{xml_call(name, **arguments)}"


DONE = "Now I know.\n</think>\n\nDone."
