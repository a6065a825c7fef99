"""All that a reply is made from. The page, `mull ask` and the bench each start their replies from one of these."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from core.chats.parts import Result, with_calls_closed
from core.chats.records import SavedReply
from core.conversation.abridging import abridged, without_oldest_results
from core.conversation.exchange import Exchange
from core.conversation.history import History, exists, fit_history, whole_history
from core.conversation.loop import Toolbox, ToolLoop
from core.conversation.options import TurnOptions
from core.conversation.turn import RunningTurn, start_turn
from core.engine.base import Engine
from core.engine.fitting import fits, room_in
from core.prompt.segments import MAX_CHARACTERS_PER_TOKEN
from core.prompt.tokenizer import cleaned
from core.request.attachment import Attachment
from core.request.errors import ContextError
from core.request.progress import Report
from core.request.request import Request
from core.speech.transcripts import Transcripts
from core.tools.base import Tool
from core.tools.leave import Leave
from core.tools.looks import Looks
from core.tools.servers import Servers

RESULT_SHARE = 1 / 4  # of the context
MOST_RESULT_TOKENS = 4000


@dataclass(frozen=True)
class PendingTurn:
    options: TurnOptions
    earlier: Sequence[Exchange]
    last: Exchange
    transcripts: Transcripts
    servers: Servers = field(default_factory=Servers)
    leave: Leave = field(default_factory=Leave)
    drops_old_turns: bool = True
    """Without it, a history that does not fit is refused."""

    def if_ready(self) -> "PendingTurn | None":
        """Returns what `made_ready` would, if that needs no waiting."""
        turn = self._with_speech(self.transcripts.known)
        are_started = self.servers.are_started(self.options.tools_off)
        return turn if are_started and not any(map(self.transcripts.lacks_speech, turn._files)) else None

    def made_ready(self, report: Report) -> "PendingTurn":
        """Starts the MCP servers, and listens to the clips and recordings. To stop that, `report` may raise."""
        self.servers.start(self.options.tools_off, report)
        return self._with_speech(lambda files: self.transcripts.heard(files, report))

    def start(self, engine: Engine) -> ToolLoop:
        """A request that is wrong raises here, before there is any reply."""
        turn, tools, notes = self._for_model(engine)
        tokens = min(int(engine.info.context * RESULT_SHARE), MOST_RESULT_TOKENS)
        toolbox = Toolbox(
            tools={tool.name: tool for tool in tools},
            leave=self.leave,
            most_steps=self.servers.settings.tool_steps,
            result_tokens=tokens,
            shorten=partial(_shortened, engine=engine, most=tokens),
        )
        # A continued reply keeps its text, its token count and its chosen picture. Its old ending is dropped.
        old = self.last.reply
        beginning = old.model_copy(update={"parts": with_calls_closed(old.parts), "notes": tuple(notes)})
        return ToolLoop(partial(turn._start_step, engine), replace(turn.last, reply=beginning), toolbox)

    def first_request(self, engine: Engine) -> Request:
        turn, _, _ = self._for_model(engine)
        return turn.options.request(engine.info, turn._history(engine, turn.last).messages, turn.last)

    @property
    def _files(self) -> list[Attachment]:
        return [file for exchange in (*filter(_may_be_shown, self.earlier), self.last) for file in exchange.files]

    def _with_speech(self, add_speech: Callable[[Sequence[Attachment]], Sequence[Attachment]]) -> "PendingTurn":
        return self._with_each(lambda exchange: replace(exchange, files=add_speech(exchange.files)))

    def _with_each(self, change: Callable[[Exchange], Exchange]) -> "PendingTurn":
        earlier = [change(exchange) if _may_be_shown(exchange) else exchange for exchange in self.earlier]
        return replace(self, earlier=earlier, last=change(self.last))

    def _for_model(self, engine: Engine) -> tuple["PendingTurn", list[Tool], list[str]]:
        """Returns the turn with its tools in the request, those tools, and notes for the user."""
        model = engine.info
        options = self.options
        detail = options.detail(model)
        looks = Looks(self._files, engine, detail).tools() if options.look_again else []
        tools = [*looks, *self.servers.tools(options.tools_off, taken=[look.name for look in looks])]
        problems = self.servers.problems(options.tools_off)
        if tools and not model.shows_tools:
            return self, [], [*problems, f"{model.name} cannot call tools, so it was offered none."]
        _check_room_for(tools, engine)
        system = "\n\n".join(filter(None, [options.system, *(f"{text} Its tools are missing." for text in problems)]))
        settings = replace(options.settings, tools=[*options.settings.tools, *(tool.definition for tool in tools)])
        turn = replace(self, options=replace(options, system=system, settings=settings))
        if looks:
            turn = turn._with_each(lambda one: abridged(one.for_model(model), engine, detail))
        return turn, tools, [*problems, *turn.last.remarks]

    def _history(self, engine: Engine, last: Exchange) -> History:
        if self.drops_old_turns:
            return fit_history(engine, self.options, self.earlier, last)
        return whole_history(engine.info, self.earlier)

    def _start_step(self, engine: Engine, last: Exchange) -> RunningTurn:
        shown = self._with_room_for_a_reply(engine, last)
        history = self._history(engine, shown)
        notes = [*last.reply.notes, *history.notes]
        if shown is not last:
            notes.append("The context was full, so the model no longer saw its first results.")
        beginning = SavedReply(
            parts=last.reply.parts,
            tokens=last.reply.tokens,
            boxes_on=last.reply.boxes_on,
            left_out=history.left_out,
            seen_at=history.seen_at,
            notes=tuple(notes),
            tools_off=tuple(sorted(self.options.tools_off)),
        )
        return replace(start_turn(engine, self.options, history.messages, shown), beginning=beginning)

    def _with_room_for_a_reply(self, engine: Engine, last: Exchange) -> Exchange:
        """Leaves out as few of this reply's oldest results as need be. The latest always stays."""
        results = sum(isinstance(part, Result) for part in last.reply.parts)
        shown = last
        for count in range(1, results):
            if fits(engine, self.options.request(engine.info, [], shown), room_in(engine.info.context)):
                break
            shown = without_oldest_results(last, count)
        return shown


def _check_room_for(tools: Sequence[Tool], engine: Engine) -> None:
    tokens = engine.text_tokens(json.dumps([tool.definition for tool in tools], ensure_ascii=False)) if tools else 0
    context = engine.info.context
    if tokens > room_in(context):
        raise ContextError(
            f"The descriptions of {len(tools)} tools take {tokens:,} tokens, and the context holds {context:,} with "
            "the chat: switch some off in Settings, or take their server off the list.",
            advice="Or raise --context.",
        )


def _may_be_shown(exchange: Exchange) -> bool:
    return exchange.reply.state != "refused" and all(map(exists, exchange.files))


def _shortened(text: str, engine: Engine, most: int) -> str:
    kept = cleaned(text[: most * MAX_CHARACTERS_PER_TOKEN])
    while (tokens := engine.text_tokens(kept)) > most:
        kept = kept[: int(0.95 * len(kept) * most / tokens)]
    return kept if len(kept) == len(text) else f"{kept}\n({len(text) - len(kept):,} more characters are left out.)"
