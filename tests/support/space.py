"""What Hugging Face does with a Space's files."""

import re

# As its build logs show. Only ZeroGPU adds the bound on torch.
NEWEST_TORCH = "2.13.0"
SPACE = {"SPACE_ID": "own/demo", "SPACE_HOST": "own-demo.hf.space", "SYSTEM": "spaces", "SPACES_ZERO_GPU": "true"}


def card(folder, key):
    return re.search(rf'^{key}: "?([^"\n]+)', (folder / "README.md").read_text("utf-8"), re.MULTILINE)[1]


def added_by_the_builder(folder):
    """It installs these in one command with `requirements.txt`."""
    gradio = f"gradio[oauth,mcp]=={card(folder, 'sdk_version')}"
    return [f"torch<={NEWEST_TORCH}", gradio, "uvicorn>=0.14.0", "websockets>=10.4", "spaces==0.51.3"]
