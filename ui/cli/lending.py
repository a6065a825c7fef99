"""`mull mcp` and `mull transcribe`: Mull's eyes and ears, for an agent and for the shell."""

import json
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BeforeValidator, Field

from core import VERSION
from core.request.errors import MullError, RequestError
from core.system.settings import ModelSettings
from ui.cli.errands import Runner, file_entry

MAX_HITS = 8
_Text = Annotated[str, BeforeValidator(str)]
FilePath = Annotated[str, Field(description="A whole path, or one within the first of the folders.")]
Pages = Annotated[_Text, Field(description="Of a document, such as 4 or 7-9.")]
Time = Annotated[_Text, Field(description="In a recording or a video: seconds, or as 1:02:30.")]
Region = Annotated[
    list[Annotated[int, Field(ge=0, le=1000)]] | None,
    Field(
        min_length=4, max_length=4, description="Of a picture or one page: left, top, right, bottom, from 0 to 1000."
    ),
]


def transcribe(
    model: ModelSettings,
    file: Annotated[Path, typer.Argument(help="A recording or a video. Take a part with FILE#t=1:00,2:30.")],
    form: Annotated[
        Literal["text", "timed", "srt", "vtt"] | None,
        typer.Option("--format", help="By default, as --out's name ends, or else text.", show_default=False),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new file, in place of standard output.")] = None,
    language: Annotated[str | None, typer.Option(help="Such as en or de.", show_default="detected")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Into English.")] = False,
) -> None:
    """Write down what is said, as text or as subtitles."""
    if out and (out.exists() or not out.absolute().parent.is_dir()):
        raise RequestError(f"{out} is there already, or its folder is not: name another.")
    ending = out.suffix.lower()[1:] if out else ""
    chosen = form or (ending if ending in ("srt", "vtt") else "text")
    with Runner(model) as runner:
        text = runner.shown("transcribe", file=file_entry(file), form=chosen, language=language, translate=translate)
    if out:
        out.write_text(text, "utf-8")
    else:
        print(text, end="")


def within(folders: list[Path], written: str) -> dict[str, str]:
    """Links are followed first, so none leads out."""
    try:
        path = (folders[0] / Path(written).expanduser()).resolve()
        is_inside = any(map(path.is_relative_to, folders))
        if is_inside and path.is_file():
            return {"path": str(path)}
    except (OSError, ValueError, RuntimeError):
        is_inside = True
    if is_inside:
        raise RequestError(f"There is no file {written}: check the path.")
    raise RequestError(f"{written} lies outside the folders that Mull may read: {', '.join(map(str, folders))}.")


def mcp(
    model: ModelSettings,
    media_folder: Annotated[
        list[Path],
        typer.Option(
            envvar="MULL_MEDIA_FOLDER", exists=True, file_okay=False, help="Where it may read. May be repeated."
        ),
    ],
    project: Annotated[
        list[str] | None,
        typer.Option(help="One that it may search whole, wherever its files lie. May be repeated.", show_default=False),
    ] = None,
) -> None:
    """Serve MCP on standard input and output, so that an agent can look at, read, transcribe and search files."""
    import anyio
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

    lent = {name.casefold() for name in project or ()}
    folders = [folder.resolve() for folder in media_folder]
    about = f"Reads pictures, scans, documents, recordings and videos under {', '.join(map(str, folders))}."
    server = MCPServer("mull", version=VERSION, instructions=about, log_level="WARNING")
    tool = server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    one_at_a_time = threading.Lock()

    async def run(context: Context, errand: str, path: str | None, **arguments: Any) -> Any:
        told: list[Any] = []

        def tell(kind: str, *values: Any) -> None:
            anyio.from_thread.check_cancelled()
            if kind == "progress" and values not in told[-1:]:
                told.append(values)
                stage, fraction = values
                message = f"{stage}: {fraction:.0%}" if fraction else stage
                anyio.from_thread.run(context.report_progress, len(told), None, message)

        def work() -> Any:
            with one_at_a_time:
                return runner.run(
                    tell, errand, **arguments, **({} if path is None else {"file": within(folders, path)})
                )

        try:
            return await anyio.to_thread.run_sync(work)
        except MullError as error:
            raise ToolError(error.with_advice) from error

    @tool
    async def look(
        context: Context,
        path: FilePath,
        question: str = "",
        pages: Pages = "",
        start: Time = "",
        end: Time = "",
        region: Region = None,
    ) -> str:
        """Have a vision model describe a picture, a document's pages or a video, or answer a question about it."""
        return await run(
            context, "look", path, question=question, pages=pages, start=start, end=end, region=region or ()
        )

    @tool
    async def read(context: Context, path: FilePath, pages: Pages = "", region: Region = None) -> str:
        """Get the text of a PDF, a scan, a picture, an Office file, a mail or a web page."""
        return await run(context, "read", path, pages=pages, region=region or ())

    @tool
    async def transcribe(context: Context, path: FilePath, start: Time = "", end: Time = "", language: str = "") -> str:
        """Get what is said in a recording or a video, with times. The language is a code such as en, or is detected."""
        return await run(context, "transcribe", path, form="timed", start=start, end=end, language=language or None)

    @tool
    async def search(context: Context, project: str, query: str) -> str:
        """Search a project of the user's by words and by meaning. Returns passages, each with its file and place."""
        where = None if project.casefold() in lent else list(map(str, folders))
        hits = await run(context, "search", None, project=project, query=query, most=MAX_HITS, within=where)
        return json.dumps(hits, ensure_ascii=False)

    with Runner(model) as runner:
        server.run()
