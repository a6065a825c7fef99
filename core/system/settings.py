"""What whoever starts Mull can choose. Each field is a flag, and a `MULL_…` variable in the environment."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from core.request.groups import Detail, Pooling, Sampling


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MULL_", env_ignore_empty=True, frozen=True, protected_namespaces=())


class ModelSettings(Settings):
    model: str | None = Field(
        default=None,
        description="A folder, a .gguf file, owner/name, owner/name:Q4_K_M, a server's URL, or demo. "
        "By default, a Qwen3.5 that suits this machine.",
    )
    mmproj: Path | None = Field(
        default=None, description="The vision file of a GGUF model. By default, the one that fits it."
    )
    draft_model: str | None = Field(
        default=None,
        description="A small model that guesses ahead, so that --model writes the same text sooner.",
    )
    vision_model: str | None = Field(
        default=None,
        description="The model that looks for one that cannot see, or none. By default, one that is on this machine.",
    )
    allow_model: Annotated[list[str], NoDecode] = Field(
        default=[],
        description="A model that requests may name. By default any on this machine, but none on a shared server. "
        "May be repeated.",
    )
    max_models: int = Field(default=3, ge=1, description="The most chat models in memory at once.")
    keep_alive: float = Field(
        default=300, ge=0, description="Seconds that an idle model stays, if a request loaded it."
    )
    device: str = Field(default="auto", description="auto, cpu, cuda, cuda:N or mlx (which mps also means).")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="auto, float32, bfloat16 or float16. With auto, weights stay as they are stored.",
    )
    gpu_kernels: Literal["auto", "pytorch"] = Field(
        default="auto", description="auto takes Mull's own kernels on a GPU where they work. pytorch never does."
    )
    pack: int | None = Field(
        default=None, description="Quantize the first model's 16-bit weights to 8 or 4 bits as they load."
    )
    cache_memory: int | None = Field(
        default=None, ge=0, description="Megabytes of memory for the prompt cache. By default, half of what is free."
    )
    cache_disk: int = Field(default=4000, ge=0, description="Megabytes of disk for the prompt cache; 0 writes none.")
    threads: int | None = Field(
        default=None, ge=1, description="Threads that run the model. By default, one for each core."
    )
    context: int = Field(
        default=65536, ge=16, description="The most tokens in a prompt and its reply. The default is lowered to fit."
    )
    picture_tokens: int | None = Field(
        default=None, ge=4, description="The token budget of a picture: 384 on a CPU, 2048 on a GPU."
    )
    video_tokens: int | None = Field(
        default=None, ge=32, description="The token budget of a video: 1024 on a CPU, 8192 on a GPU."
    )
    sampling: Sampling = Field(
        default=Sampling(), description='Sampling for requests that give none, as JSON: {"temperature": 0.6}.'
    )
    template: str | None = Field(
        default=None,
        description="In place of the model's chat template: a Jinja file, an MLC JSON template or "
        "mlc-chat-config.json, or qwen3_5 or qwen3_5_nothink.",
    )
    tasks: Path | None = Field(default=None, description="A JSON file of prompts that requests name by task_id.")
    lora: Annotated[list[str], NoDecode] = Field(
        default=[], description="A PEFT folder, as FOLDER or NAME=FOLDER, for requests to name. May be repeated."
    )
    embedding_model: str = Field(
        default="ibm-granite/granite-embedding-107m-multilingual",
        description="A model that embeds, or chat for the chat model. The default is fetched at first need.",
    )
    rerank_model: str = Field(
        default="cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
        description="A cross-encoder, or chat for the chat model. The default is fetched at first need.",
    )
    pooling: Pooling | None = Field(
        default=None, description="mean, last, cls or none. By default, the embedding model's own way, or mean."
    )
    speech_model: str = Field(
        default="openai/whisper-base", description="A folder or owner/name of a Whisper. It is fetched at first need."
    )
    speech_language: str | None = Field(
        default=None, description="The language that is spoken, such as en or de. By default, it is detected."
    )
    no_listening: bool = Field(default=False, description="Show the model a clip's frames without its speech.")

    remote_key: str | None = Field(
        default=None, repr=False, description="The API key of the server that --model names."
    )
    remote_timeout: float = Field(
        default=300, gt=0, le=86400, description="Seconds for which that server may be silent."
    )

    @field_validator("lora", "allow_model", mode="before")
    @classmethod
    def _listed(cls, folders: object) -> object:
        return folders.split(os.pathsep) if isinstance(folders, str) else folders

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mlx|mps|cuda(:\d+)?", device):
            raise ValueError("use auto, cpu, cuda, cuda:N or mlx")
        return "mlx" if device == "mps" else device

    @field_validator("pack")
    @classmethod
    def _eight_or_four(cls, bits: int | None, others: ValidationInfo) -> int | None:
        if bits not in (None, 4, 8):
            raise ValueError("use 8 or 4")
        if bits and others.data.get("dtype", "auto") != "auto":
            raise ValueError("--dtype names the weights' type too, so give only one")
        return bits

    @property
    def detail(self) -> Detail:
        return Detail(picture_tokens=self.picture_tokens, video_tokens=self.video_tokens)

    @property
    def local_only(self) -> list[str]:
        """The flags that were given, and mean something only for a model on this machine."""
        names = (
            "mmproj",
            "draft_model",
            "device",
            "dtype",
            "gpu_kernels",
            "pack",
            "cache_memory",
            "cache_disk",
            "threads",
            "template",
            "tasks",
            "lora",
        )
        return [
            name.replace("_", "-") for name in names if getattr(self, name) != type(self).model_fields[name].default
        ]


class ToolSettings(Settings):
    mcp: Path | None = Field(default=None, description='A file of MCP servers: the usual {"mcpServers": {…}}.')
    allow_tool: Annotated[list[str], NoDecode] = Field(
        default=[], description="A tool that runs without asking: NAME, or SERVER/NAME. May be repeated."
    )
    look_again: bool = Field(default=False, description="Let the model zoom, watch, read and search in its files.")
    tool_steps: int = Field(default=10, ge=1, le=1000, description="The most rounds of calls in one reply.")
    tool_seconds: float = Field(default=60, gt=0, le=86400, description="For one call, and for a server to start.")

    @field_validator("allow_tool", mode="before")
    @classmethod
    def _listed_tools(cls, names: object) -> object:
        return names.split(",") if isinstance(names, str) else names


class PublicSettings(Settings):
    public_tokens: int = Field(default=4096, ge=2, description="With --public, the most tokens in a reply.")
    public_replies: int = Field(default=120, ge=1, description="With --public, replies an hour for each address.")
    public_minutes: float = Field(
        default=60, gt=0, description="With --public, how long an idle chat or a file is kept."
    )


class ServerSettings(PublicSettings, ToolSettings):
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=7860, ge=1, le=65535, description="The port of the page and the API.")
    api_key: str | None = Field(
        default=None,
        repr=False,
        description="A key that API requests must send as a bearer token; or several, with commas.",
    )
    sign_in: bool = Field(default=False, description="For a team: the page is open to those that `mull users` lists.")
    public: bool = Field(default=False, description="For anyone: each visitor has a capped share, and nothing is kept.")
    no_sign_in: bool = Field(
        default=False, description="Let whoever can reach --host use the page, and see your chats."
    )
    allow_host: Annotated[list[str], NoDecode] = Field(
        default=[], description="With --no-sign-in, a host name that leads to this server. May be repeated."
    )
    root_path: str = Field(default="", description="The sub-path at which a proxy shows Mull, such as /mull.")
    no_browser: bool = Field(default=False, description="Do not open the page.")
    media_folder: Path | None = Field(
        default=None, description="Let API requests name files in this folder as file:// URLs."
    )
    allow_private_urls: bool = Field(
        default=False, description="Let API requests name media on this machine or its network."
    )

    @field_validator("allow_host", mode="before")
    @classmethod
    def _listed(cls, names: object) -> object:
        return names.split(",") if isinstance(names, str) else names

    @field_validator("root_path")
    @classmethod
    def _one_slash_in_front(cls, path: str) -> str:
        if not re.fullmatch(r"[\w.~/-]*", path, re.ASCII):
            raise ValueError("give only the path, such as /mull")
        return f"/{path.strip('/')}".rstrip("/")

    @property
    def own_machine(self) -> bool:
        """Only then may the page name this machine's folders, and switch models."""
        return not (self.sign_in or self.public or self.no_sign_in)

    @property
    def api_keys(self) -> list[str]:
        return [key.strip() for key in (self.api_key or "").split(",") if key.strip()]
