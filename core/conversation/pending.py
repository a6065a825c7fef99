"""`PendingTurn` holds everything needed to start a reply. The page, `mull ask` and the bench all use it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from core.chats.records import Result, SavedReply, with_calls_closed
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.grounding import Grounding, asks_for_citations, sources_in
from core.conversation.history import History, abridged, exists, fit_history, whole_history, without_oldest_results
from core.conversation.loop import RunningTurn, Toolbox, ToolLoop, start_turn
from core.conversation.sight import BorrowedEyes
from core.engine.base import Engine
from core.engine.fitting import fits, room_in
from core.engine.shares import Shares
from core.media.documents import contents_of
from core.prompt.segments import MAX_CHARACTERS_PER_TOKEN
from core.prompt.tokenizer import cleaned
from core.reply.citations import checked
from core.request.errors import ContextError
from core.request.events import Report, silent
from core.request.request import Attachment, Request
from core.request.sources import Source
from core.speech.listener import Transcripts
from core.tools.approval import Approval
from core.tools.base import Tool
from core.tools.looks import Looks
from core.tools.servers import OwnServers, Servers

RESULT_SHARE = 1 / 4  # of the context, for one tool result
MAX_RESULT_TOKENS = 4000


@dataclass(frozen=True)
class PendingTurn:
    options: TurnOptions
    earlier: Sequence[Exchange]
    last: Exchange
    transcripts: Transcripts
    servers: Servers = field(default_factory=Servers)
    approval: Approval = field(default_factory=Approval)  # the user's permission to run tools
    eyes: BorrowedEyes | None = None
    project: Callable[[Engine], Grounding] | None = None
    standing: Sequence[Source] = ()  # the project's passages in the system prompt
    drops_old_turns: bool = True
    """If False, a history that is too long raises an error, and does not lose its oldest turns."""

    def if_ready(self) -> "PendingTurn | None":
        """Returns the turn with its transcripts attached, or None if a transcript or an MCP server is not ready."""
        turn = self._with_files(self.transcripts.known)
        servers_started = self._own_servers.are_started(excluding=self.options.tools_off)
        needs_transcript = any(self.transcripts.lacks_speech(file) for file in turn._files)
        return turn if servers_started and not needs_transcript else None

    def made_ready(self, report: Report) -> "PendingTurn":
        """Starts the MCP servers, and transcribes clips and recordings. The caller cancels by raising in `report`."""
        self._own_servers.start(report, excluding=self.options.tools_off)
        return self._with_files(lambda files: self.transcripts.heard(files, report))

    def is_slow_to_start(self, engine: Engine) -> bool:
        """Whether `start` may take long, for a search, a look or a summary."""
        if self.project:
            return True
        if self.eyes and not engine.info.sees and self.eyes.has_work(self.last):
            return True
        shares = self._shares(engine)
        turn = self._as_seen(engine)
        messages = (list(filter(exists, exchange.files)) for exchange in (*turn.earlier, turn.last))
        return not self._looks_again(engine) and any(map(shares.speech_shares, messages))

    def start(self, engine: Engine, report: Report = silent) -> ToolLoop:
        """A request that is wrong raises here, before there is any reply. `report` is told of looks and summaries."""
        tool_changes = self._own_servers.tool_changes
        tokens_per_result = result_tokens(engine)
        turn, own_tools, grounding = self._in_project(engine)
        found_notes: tuple[str, ...] = ()
        if grounding and grounding.searches and not self.last.reply.parts:
            turn = replace(turn, last=grounding.with_passages(self.last, self.earlier, tokens_per_result, report))
            found_notes = turn.last.reply.notes
        if self.eyes and not engine.info.sees:
            turn = replace(turn, last=self.eyes.looked(turn.last, report))
            own_tools += self.eyes.tools(self._files) if engine.info.shows_tools else []
        fitted = turn._as_seen(engine)._fitted(engine, report)
        if self.options.cites:
            fitted = fitted._with_changed_exchanges(asks_for_citations)
        prepared, tools, notes = fitted._for_model(engine, own_tools)
        by_name = {tool.name: tool for tool in tools}

        def start_step(last: Exchange) -> RunningTurn:
            nonlocal prepared, tool_changes
            if by_name and tool_changes != (tool_changes := self._own_servers.tool_changes):
                prepared, tools, _ = fitted._for_model(engine, own_tools)
                by_name.update({tool.name: tool for tool in tools})
            return prepared._start_step(engine, last)

        toolbox = Toolbox(
            tools=by_name,
            approval=self.approval,
            max_steps=self.servers.settings.tool_steps,
            result_tokens=tokens_per_result,
            shorten=partial(_shortened, engine=engine, most=tokens_per_result),
        )
        # The reply is empty unless it is being continued. Give it this turn's notes, and close any unanswered calls.
        old = prepared.last.reply
        reopened = old.model_copy(update={"parts": with_calls_closed(old.parts), "notes": (*found_notes, *notes)})
        exchange = replace(prepared.last, reply=reopened)
        return ToolLoop(start_step, exchange, toolbox)

    def first_request(self, engine: Engine) -> Request:
        turn, own_tools, _ = self._in_project(engine)
        turn, _, _ = turn._fitted(engine, silent)._for_model(engine, own_tools)
        return turn.options.request(engine.info, turn._history(engine, turn.last).messages, turn.last)

    def _in_project(self, engine: Engine) -> tuple["PendingTurn", list[Tool], Grounding | None]:
        """The project comes first in the system prompt, so that its chats share as much of the cache as they can."""
        if not self.project:
            return self, [], None
        grounding = self.project(engine)
        tools = [grounding.tool()] if grounding.searches and engine.info.shows_tools else []
        system = "\n\n".join(filter(None, [grounding.system(has_tool=bool(tools)), self.options.system]))
        settings = replace(self.options.settings, project=grounding.project.id)
        options = replace(self.options, system=system, settings=settings)
        return replace(self, options=options, standing=grounding.standing), tools, grounding

    @property
    def _own_servers(self) -> OwnServers:
        return self.servers.of(self.options.settings.owner)

    @property
    def _files(self) -> list[Attachment]:
        files: list[Attachment] = []
        for exchange in self.earlier:
            if exchange.reply.state != "refused":
                files += filter(exists, exchange.files)
        return [*files, *self.last.files]

    def _looks_again(self, engine: Engine) -> bool:
        return self.options.look_again and engine.info.shows_tools

    def _shares(self, engine: Engine) -> Shares:
        return Shares(engine, self.options.detail(engine.info), self.options.settings, self.transcripts.folder_for)

    def _as_seen(self, engine: Engine) -> "PendingTurn":
        return self if engine.info.sees else self._with_changed_exchanges(Exchange.as_seen)

    def _fitted(self, engine: Engine, report: Report) -> "PendingTurn":
        """A model that can look again is shown only the beginning of a long file, and fetches the rest."""
        if self._looks_again(engine):
            return self
        return self._with_files(partial(self._shares(engine).fitted, report=report))

    def _with_files(self, change: Callable[[Sequence[Attachment]], Sequence[Attachment]]) -> "PendingTurn":
        return self._with_changed_exchanges(lambda exchange: replace(exchange, files=change(exchange.files)))

    def _with_changed_exchanges(self, change: Callable[[Exchange], Exchange]) -> "PendingTurn":
        """Applies `change` to each exchange that the model may be shown."""
        earlier = [_apply_to_existing_files(exchange, change) for exchange in self.earlier]
        return replace(self, earlier=earlier, last=change(self.last))

    def _for_model(self, engine: Engine, own_tools: Sequence[Tool] = ()) -> tuple["PendingTurn", list[Tool], list[str]]:
        """Returns (turn, tools, notes for the user).

        The turn is a copy of this one, with the tools' definitions, and word of their servers in its system prompt.
        """
        model = engine.info
        options = self.options
        detail = options.detail(model)
        look_tools = Looks(self._files, engine, detail).tools() if options.look_again else []
        servers = self._own_servers
        server_tools = servers.tools(
            excluding=options.tools_off, taken=[tool.name for tool in (*own_tools, *look_tools)]
        )
        tools = [*own_tools, *look_tools, *server_tools]
        problems = servers.problems(excluding=options.tools_off)
        if tools and not model.shows_tools:
            return self, [], [*problems, f"{model.name} cannot call tools, so it was offered none."]
        _check_room_for(tools, engine)
        paragraphs = [options.system] if options.system else []
        paragraphs += servers.instructions(server_tools)
        for server_problem in problems:
            paragraphs.append(f"{server_problem} Its tools are missing.")
        system = "\n\n".join(paragraphs)
        settings = replace(options.settings, tools=[*options.settings.tools, *(tool.definition for tool in tools)])
        turn = replace(self, options=replace(options, system=system, settings=settings))

        def cut_long_files(exchange: Exchange) -> Exchange:
            """Cuts each long file to its beginning, and records that in the exchange's `remarks`."""
            return abridged(exchange.for_model(model), engine, detail)

        if look_tools:  # the model can fetch the rest with these tools
            turn = turn._with_changed_exchanges(cut_long_files)
        return turn, tools, [*problems, *turn.last.remarks]

    def _history(self, engine: Engine, last: Exchange) -> History:
        if self.drops_old_turns:
            return fit_history(engine, self.options, self.earlier, last)
        return whole_history(engine.info, self.earlier)

    def _start_step(self, engine: Engine, last: Exchange) -> RunningTurn:
        shown, dropped_results = self._with_room_for_a_reply(engine, last)
        history = self._history(engine, shown)
        notes = [*last.reply.notes, *history.notes]
        if dropped_results:
            notes.append("The context was full, so the model no longer saw its first results.")
        # Only these fields carry over from the reply so far. Its state and any error start afresh.
        reply_so_far = SavedReply(
            parts=last.reply.parts,
            seen=last.reply.seen,
            tokens=last.reply.tokens,
            boxes_on=last.reply.boxes_on,
            left_out=history.left_out,
            seen_at=history.picture_size,
            notes=tuple(notes),
        )
        try:
            running = start_turn(engine, self.options, history.messages, shown, reply_so_far)
        except ContextError as error:
            if not last.files or not error.tokens:
                raise
            problem = f"{str(error).rpartition(': ')[0]}: {_ways_to_shorten(last.files, engine, self.options)}."
            raise ContextError(problem, error.tokens, error.context, advice=error.advice) from error
        if self.options.cites or self.project:
            earlier = [own for own in self.earlier[history.left_out :] if own.reply.state != "refused"]
            present = (replace(own, files=list(filter(exists, own.files))) for own in (last, *reversed(earlier)))
            sources = [*(source for own in present for source in sources_in(own)), *self.standing]
            running.check = cache(lambda text: checked(text, sources, last.question) if sources or self.project else ())
        return running

    def _with_room_for_a_reply(self, engine: Engine, last: Exchange) -> tuple[Exchange, int]:
        """Drops this reply's oldest tool results until the turn fits without any history. The newest always stays.

        Returns the shortened exchange, and how many results were dropped.
        """
        result_count = sum(isinstance(part, Result) for part in last.reply.parts)
        room = room_in(engine.info.context)

        def fits_alone(exchange: Exchange) -> bool:
            return fits(engine, self.options.request(engine.info, history=[], last=exchange), room)

        shown = last
        dropped = 0
        while dropped < result_count - 1 and not fits_alone(shown):
            dropped += 1
            shown = without_oldest_results(last, dropped)
        return shown, dropped


def result_tokens(engine: Engine) -> int:
    return min(int(engine.info.context * RESULT_SHARE), MAX_RESULT_TOKENS)


def _ways_to_shorten(files: Sequence[Attachment], engine: Engine, options: TurnOptions) -> str:
    """Earlier turns have been left out already, so only less of this turn's files can help."""
    ways = []
    for file in files:
        contents = contents_of(file)
        if contents.unit:
            ways.append(f"choose fewer {contents.unit}s of {file.name}")
        elif contents.duration:
            ways.append(f"trim {file.name}")
    ways = ways[:2]
    if any(contents_of(file).kind in ("picture", "clip") for file in files):
        ways.append("lower the detail")
    if engine.info.shows_tools and not options.look_again and any(contents_of(file).text for file in files):
        ways.append("let the model look again, so that it fetches only what it needs")
    return ", or ".join(ways or ["attach less"])


def _check_room_for(tools: Sequence[Tool], engine: Engine) -> None:
    tokens = engine.text_tokens(json.dumps([tool.definition for tool in tools], ensure_ascii=False)) if tools else 0
    context = engine.info.context
    if tokens > room_in(context):
        raise ContextError(
            f"The descriptions of {len(tools)} tools take {tokens:,} tokens, and the context holds {context:,} with "
            "the chat: switch some off in Settings, or take their server off the list.",
            advice="Or raise --context.",
        )


def _apply_to_existing_files(exchange: Exchange, change: Callable[[Exchange], Exchange]) -> Exchange:
    """Hides missing files while `change` runs on the exchange, then restores them so that `fit_history` can warn."""
    if exchange.reply.state == "refused":  # the model is never shown it
        return exchange
    present = [file for file in exchange.files if exists(file)]
    lost = [file for file in exchange.files if not exists(file)]
    changed = change(replace(exchange, files=present))
    return replace(changed, files=[*changed.files, *lost])


def _shortened(text: str, engine: Engine, most: int) -> str:
    kept = cleaned(text[: most * MAX_CHARACTERS_PER_TOKEN])
    while (tokens := engine.text_tokens(kept)) > most:
        share_that_fits = 0.95 * most / tokens  # with a margin, since some characters cost more than others
        kept = kept[: int(len(kept) * share_that_fits)]
    return kept if len(kept) == len(text) else f"{kept}\n({len(text) - len(kept):,} more characters are left out.)"
