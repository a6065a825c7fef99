"""The tool loop: the model writes, its calls are run, and it goes on from their results, until it answers."""

import contextvars
import queue
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from core.chats.records import Call, File, Part, Result, SavedReply, Text, Thought, open_calls
from core.conversation.exchange import Exchange, TurnOptions
from core.engine.base import STOPPING, Engine, ModelInfo, Reply, Stream
from core.request.errors import MullError
from core.request.events import Answer, Finished, Progress, Reasoning, ToolCall
from core.request.request import Attachment, Message
from core.request.sources import Check
from core.system.logs import log
from core.tools.approval import Approval, Decision
from core.tools.base import CallContext, Outcome, Tool

SWITCHED = "The model was switched in mid-reply."
SHUT_DOWN = "Mull was shut down in mid-reply."


@dataclass
class RunningTurn:
    """One step of a reply: ask the model, and gather what it writes into parts."""

    stream: Stream
    model: ModelInfo
    beginning: SavedReply  # what is known before the stream starts: notes on the history, and any text to continue
    shown: Sequence[Attachment] = ()  # the pictures and clips in the prompt
    stopped: bool = False
    check: Callable[[str], tuple[Check, ...]] = lambda _: ()  # of a text, once the reply has ended
    _call_prefix: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:16]}")

    def stop(self) -> None:
        self.stopped = True
        self.stream.cancel()

    @property
    def reply(self) -> SavedReply:
        """The reply as far as it has come."""
        # `error` and `finished` are read before the text, so that an ended reply never lacks its last words.
        error = self.stream.error
        finished = self.stream.finished
        fields: dict[str, Any] = {
            "parts": self._parts(),
            "model": self.stream.model or self.model.name,
            "context": self.model.context,
            "box_scale": self.model.reply_format.box_scale,
            "used": self.stream.prompt_tokens,
        }
        if error:
            fields |= {"state": "failed", "error": str(error)}
        elif finished:
            fields |= self._ending(finished)
            fields["parts"] = tuple(
                Text(text=part.text, checks=self.check(part.text)) if isinstance(part, Text) else part
                for part in fields["parts"]
            )
        return self.beginning.model_copy(update=fields)

    def _parts(self) -> tuple[Part, ...]:
        """Returns the saved parts plus the stream's.

        New thought and text are appended to the thought and the text that follow the last tool result.
        """
        earlier_rounds, last_round = _split_after_last_result(self.beginning.parts)
        thoughts = [part for part in last_round if isinstance(part, Thought)]
        texts = [part for part in last_round if isinstance(part, Text)]
        thought = "".join(part.text for part in thoughts) + self.stream.text(Reasoning)
        seconds = sum(part.seconds for part in thoughts) + self.stream.thought_seconds
        text = "".join(part.text for part in texts) + self.stream.text(Answer)

        parts = list(earlier_rounds)
        if thought:
            parts.append(Thought(text=thought, seconds=seconds))
        if text:
            parts.append(Text(text=text))
        parts += [part for part in last_round if isinstance(part, Call)]
        calls = [event for event in self.stream.events.copy() if isinstance(event, ToolCall)]
        for number, call in enumerate(calls):
            parts.append(Call(id=f"{self._call_prefix}_{number}", name=call.name, arguments=dict(call.arguments)))
        return tuple(parts)

    def _ending(self, finished: Finished) -> dict[str, Any]:
        notes = [*self.beginning.notes, *finished.notes]
        if finished.reason == "cancelled" and not self.stopped:
            notes.append(ended_because(self.stream.interruption))
        written = finished.usage.completion_tokens
        # A saved reply has no state for calls, since its parts show them.
        state = "stop" if finished.reason == "tool_calls" else finished.reason
        return {
            "state": state,
            "notes": tuple(dict.fromkeys(notes)),
            "tokens": self.beginning.tokens + written,
            "used": self.stream.prompt_tokens + written,
            "first_token_seconds": finished.timings.first_token,
            "tokens_per_second": finished.tokens_per_second,
        }


def ended_because(interruption: str) -> str:
    """Returns the note for a reply that the server cut off."""
    return SHUT_DOWN if interruption == STOPPING else SWITCHED


def start_turn(
    engine: Engine, options: TurnOptions, history: Sequence[Message], last: Exchange, beginning: SavedReply
) -> RunningTurn:
    """A request that is wrong raises here, before there is any reply."""
    model = engine.info
    request = options.request(model, history, last)
    return RunningTurn(engine.stream(request), model, beginning=beginning, shown=request.attachments)


def _split_after_last_result(parts: Sequence[Part]) -> tuple[Sequence[Part], Sequence[Part]]:
    ends = [number for number, part in enumerate(parts, 1) if isinstance(part, Result)]
    cut = max(ends, default=0)
    return parts[:cut], parts[cut:]


MAX_CALLS = 16  # in one step
DENIED = "The user did not allow this call. Do not try it again."
NOT_RUN = "The reply was stopped, so this call was not run."
NO_MORE_STEPS = "This call was not run, since the reply has used up its calls. Answer now, from what you have."


@dataclass(frozen=True)
class Toolbox:
    tools: Mapping[str, Tool] = field(default_factory=dict)
    approval: Approval = field(default_factory=Approval)
    max_steps: int = 0  # in which calls are run
    result_tokens: int = 0
    shorten: Callable[[str], str] = str  # cuts a result's text to that size


@dataclass(frozen=True)
class Asking:
    """A call that waits for the user's approval."""

    call: Call
    tool: Tool
    decisions: queue.SimpleQueue[Decision] = field(default_factory=queue.SimpleQueue)


class ToolLoop:
    """One reply. Without tools it is a single step, and needs no thread."""

    def __init__(self, start_step: Callable[[Exchange], RunningTurn], last: Exchange, toolbox: Toolbox) -> None:
        """Starts the first step, so a wrong request raises here. No tool runs before `begin`."""
        self.asking: Asking | None = None
        self.calling: Progress | None = None  # of the call that runs now
        self._start_step = start_step
        self._last = last
        self._toolbox = toolbox
        self._step = start_step(last)
        self._between_steps: SavedReply | None = None  # the reply, while the step's own is out of date
        self._stopped = threading.Event()
        self._interruption = ""
        self._ended = threading.Event()
        self._failure: MullError | None = None
        self._lock = threading.Lock()
        self._happenings = queue.SimpleQueue[Stream | Asking | Result | None]()
        self._happenings.put(self.stream)
        self._has_begun = False
        self.on_end: Callable[[], object] = lambda: None  # it may be called twice

    def begin(
        self, save: Callable[[], None] = lambda: None, keep: Callable[[Attachment], Attachment] = lambda file: file
    ) -> "ToolLoop":
        """`save` stores the reply as it stands. `keep` stores a result's file, and returns the copy."""
        self._has_begun = True
        for file in self._last.result_files.values():  # those that were found before the reply began
            with suppress(MullError):  # the disk is full, which the reply's own save will tell
                keep(file)
        if self._toolbox.tools:
            # ZeroGPU knows its visitor by a context variable.
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._run, save, keep), name="tools", daemon=True).start()
        else:
            self.stream.when_done(lambda _: self._end())
        return self

    @property
    def stream(self) -> Stream:
        """That of the latest step."""
        return self._step.stream

    @property
    def done(self) -> bool:
        return self._ended.is_set() if self._toolbox.tools else self.stream.done

    @property
    def reply(self) -> SavedReply:
        """The reply as far as it has come."""
        done = self.done  # read first, so that an ended reply is whole
        with self._lock:
            reply = self._between_steps or self._step.reply
        return reply if done or not self._toolbox.tools else reply.model_copy(update={"state": "writing"})

    @property
    def exchange(self) -> Exchange:
        """The question with its reply so far, and the files that its tools gave."""
        return replace(self._last, reply=self.reply)

    def wait(self) -> None:
        self._ended.wait() if self._toolbox.tools else self.stream.wait()

    def result(self) -> Reply:
        """Waits, and returns all steps as one reply, with the figures of the last. A failure is raised."""
        self.wait()
        if self._failure:
            raise self._failure
        last = self.stream.result()
        reply = self.reply
        reason = "cancelled" if reply.state == "cancelled" else last.finished.reason
        return replace(
            last,
            reasoning=reply.reasoning,
            answer=reply.answer,
            tool_calls=[ToolCall(part.name, part.arguments, part.id) for part in reply.parts if isinstance(part, Call)],
            finished=replace(last.finished, notes=reply.notes, reason=reason),
        )

    def __iter__(self) -> Iterator[Stream | Asking | Result]:
        """For one reader: each step's stream, each call that waits for `decide`, and each result, in order."""
        return iter(self._happenings.get, None)

    def decide(self, call_id: str, decision: Decision) -> bool:
        """Returns whether that call was waiting. Only the first decision on it counts."""
        with self._lock:
            asking = self.asking
            if asking is None or asking.call.id != call_id:
                return False
            if decision == "always":
                self._toolbox.approval.remember(asking.tool.approval_key)
            self.asking = None
        asking.decisions.put(decision)
        return True

    def stop(self, interruption: str = "") -> None:
        """An `interruption` is the server's reason, if it was not the user who stopped it."""
        with self._lock:
            self._interruption = interruption
            self._stopped.set()
            self._stop_step()
            asking = self.asking
        if asking:
            self.decide(asking.call.id, "deny")
        if not self._has_begun:
            self.on_end()

    def _stop_step(self) -> None:
        self.stream.interrupt(self._interruption) if self._interruption else self._step.stop()

    def _run(self, save: Callable[[], None], keep: Callable[[Attachment], Attachment]) -> None:
        try:
            self._run_steps(save, keep)
        except Exception as error:
            if not isinstance(error, MullError):
                log.exception("A reply with tools failed")
                error = MullError(f"The reply failed ({type(error).__name__}): try again, or see the server's log.")
            self._failure = error
            self._update(state="failed", error=str(error))
        finally:
            self._end()

    def _end(self) -> None:
        self.on_end()
        self._ended.set()
        self._happenings.put(None)

    def _run_steps(self, save: Callable[[], None], keep: Callable[[Attachment], Attachment]) -> None:
        max_steps = self._toolbox.max_steps
        for step in range(1, max_steps + 3):
            self.stream.wait()
            calls = open_calls(self._step.reply.parts)
            if self._step.reply.state != "stop" or not calls:
                return
            self._update()
            save()  # so that after a crash, Continue does not write these calls anew, and run them a second time
            for number, call in enumerate(calls):
                self._add(self._answer(call, keep, may_run=step <= max_steps and number < MAX_CALLS))
            if self._stopped.is_set():
                notes = [ended_because(self._interruption)] if self._interruption else []
                return self._update(state="cancelled", notes=(*self.reply.notes, *notes))
            if step > max_steps + 1:
                note = f"The model went on calling tools past its limit of {max_steps} steps, and was stopped."
                return self._update(state="cancelled", notes=(*self.reply.notes, note))
            self._next_step()

    def _next_step(self) -> None:
        step = self._start_step(self.exchange)
        with self._lock:
            self._step = step
            self._between_steps = None
            if self._stopped.is_set():
                self._stop_step()
        self._happenings.put(step.stream)

    def _update(self, **fields: object) -> None:
        with self._lock:
            self._between_steps = (self._between_steps or self._step.reply).model_copy(update=fields)

    def _add(self, result: Result) -> None:
        self._update(parts=(*self.reply.parts, result))
        self._happenings.put(result)

    def _answer(self, call: Call, keep: Callable[[Attachment], Attachment], *, may_run: bool) -> Result:
        tools = self._toolbox.tools
        if call.name not in tools:
            return Result(id=call.id, outcome="error", text=f"There is no such tool. There are: {', '.join(tools)}.")
        if refusal := self._refusal(call, tools[call.name]) if may_run else NO_MORE_STEPS:
            return Result(id=call.id, outcome="refused", text=refusal)
        try:
            outcome = self._call(call, tools[call.name])
            files = [keep(file) for file in outcome.files]
        except MullError as error:
            return Result(id=call.id, outcome="error", text=self._toolbox.shorten(str(error)))
        result_files = {**self._last.result_files, **{file.digest: file for file in files}}
        self._last = replace(self._last, result_files=result_files)
        self._update(notes=tuple(dict.fromkeys([*self.reply.notes, *outcome.notes])))
        text = self._toolbox.shorten(outcome.text)
        sources = tuple(own for own in outcome.sources if all(line in text for line in own.text.splitlines()))
        return Result(id=call.id, text=text, files=tuple(map(File.of, files)), sources=sources)

    def _refusal(self, call: Call, tool: Tool) -> str:
        """Returns why the call may not run, or nothing if it may. This waits for the user, if they can be asked."""
        approval = self._toolbox.approval
        is_allowed = approval.is_given(tool)
        if not is_allowed and approval.can_ask:
            asking = Asking(call, tool)
            with self._lock:
                if self._stopped.is_set():
                    return NOT_RUN
                self.asking = asking
            self._happenings.put(asking)
            is_allowed = asking.decisions.get() != "deny"
        if self._stopped.is_set():
            return NOT_RUN
        if not is_allowed and not approval.can_ask:
            self._update(
                notes=(*self.reply.notes, f"{tool.name} was not run. To allow it, add --allow-tool {tool.name}")
            )
        return "" if is_allowed else DENIED

    def _call(self, call: Call, tool: Tool) -> Outcome:
        def report(progress: Progress) -> None:
            self.calling = replace(progress, stage=": ".join(filter(None, [f"Running {call.name}", progress.stage])))

        report(Progress(""))
        try:
            context = CallContext(self._stopped, self._step.shown, self._toolbox.result_tokens, report)
            return tool.run(call.arguments, context)
        finally:
            self.calling = None
