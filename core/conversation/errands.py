"""What the terminal and `mull mcp` ask of a Mull. It is the same in their own process and in one that is serving.

Arguments, results and what is told on the way are all plain JSON.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from core.chats.records import Result, SavedReply
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.grounding import Grounding, verdict
from core.conversation.loop import Asking, ToolLoop
from core.conversation.pending import PendingTurn
from core.conversation.service import ChatService, Visit
from core.conversation.sight import BorrowedEyes
from core.engine.base import Stream
from core.engine.encoders import CHAT
from core.engine.eyes import MAX_PICTURES, NONE, label_of, pictures_in, usual_question
from core.engine.manager import ModelManager
from core.media.documents import contents_of, parts_of
from core.media.notation import named_file, read_pages, read_time
from core.media.sections import named
from core.media.sound import open_sound
from core.media.storyboard import lines_of, transcript
from core.media.subtitles import write_subtitles
from core.model_store.disk import as_started
from core.projects.service import Projects
from core.projects.store import Project
from core.request.errors import LoadError, MediaError, RequestError
from core.request.events import Answer, Progress, Reasoning, ToolCall
from core.request.groups import Stopping
from core.request.request import LOCAL, Attachment, Request
from core.request.speech import Hints, Speech
from core.sharing.policy import Policy
from core.speech.listener import Transcripts, in_home
from core.system.paths import home
from core.system.settings import ModelSettings
from core.tools.approval import Approval
from core.tools.servers import Servers

LOOK_SECONDS = 0.02
STILL_THERE_SECONDS = 0.5
MAX_READ_CHARACTERS = 40_000
Tell = Callable[..., Any]
"""Is given the kind of a happening and its values. It raises to end the errand, and answers an `asking`."""


@dataclass
class Errands:
    manager: ModelManager
    servers: Servers
    tell: Tell
    model: str = ""  # as --model takes it; by default, the one that the Mull has
    running: ChatService | None = None  # of a Mull that is serving

    @cached_property
    def service(self) -> ChatService:
        return self.running or ChatService(self.manager, home(), Policy(), self.servers)

    @cached_property
    def projects(self) -> Projects:
        return self.running.projects if self.running else Projects(self.manager)

    def close(self) -> None:
        for part in ("projects", "service"):
            if part in vars(self) and not self.running:
                getattr(self, part).close()

    def serves(self, settings: dict[str, Any]) -> bool:
        """Whether this Mull runs with these settings of `ModelSettings`."""
        own = self.manager.settings.model_dump(mode="json")
        return all(own.get(name) == value for name, value in settings.items() if name in ModelSettings.model_fields)

    def _report(self, progress: Progress) -> None:
        self.tell("progress", progress.stage, progress.fraction)

    def _source(self) -> str:
        """Waits until the default model has loaded, unless another is wanted."""
        manager = self.manager
        is_first = not manager.loads and not self.running
        if is_first:
            manager.load_in_background()
        while not manager.status.model and (progress := manager.status.progress):
            self._report(progress)
            time.sleep(5 * LOOK_SECONDS)
        if not manager.status.model:
            raise LoadError(manager.status.error)
        for notice in manager.status.notices if is_first else ():
            self.tell("note", notice)
        if manager.is_default(self.model):
            return manager.status.source
        return manager.source_named(self.model) or as_started(self.model, manager.settings)

    def _transcripts(self, hints: Hints | None = None) -> Transcripts:
        hears_clips = hints is not None or not self.manager.settings.no_listening
        return Transcripts(self.manager.listener, hears_clips=hears_clips, folder_for=in_home, hints=hints or Hints())

    def ask(self, question: str, files: Sequence[Any], can_ask: bool, project: str = "", **asking: Any) -> None:
        attachments = _attachments(files)
        options = _options(**asking)
        approval = Approval(self.servers.settings.allow_tool, owner="" if can_ask else None, can_ask=can_ask)
        last = Exchange(question, attachments)
        pending = PendingTurn(options, [], last, self._transcripts(), self.servers, approval, drops_old_turns=False)
        if project:
            pending = replace(pending, project=partial(Grounding, self.projects, self._project(project)))
        pending = pending.made_ready(self._report)
        with (lease := self.manager.lease(self._source(), self._report, fetch=True)) as engine:
            pending = replace(pending, eyes=BorrowedEyes(self.manager.eyes, options.settings, lease.source))
            self._follow(pending.start(engine, self._report).begin())

    def chat(self, chat: str, question: str, files: Sequence[Any], project: str = "", **asking: Any) -> None:
        """The chat is stored with the page's. Without an id it is a new one, whose id is told."""
        attachments, source = _attachments(files), self._source()
        self.manager.lease(source, self._report, fetch=True).release() if self.model else None
        self.service.open(visit := Visit(""), chat, project=project and self._project(project).id)
        self.service.ask(visit, replace(_options(**asking), model=source if self.model else ""), question, attachments)
        live = self.service.replies.of(visit.chat)
        try:
            self.tell("chat", visit.chat)
            while live and live.busy and not live.running:
                self._report(live.waiting_for)
                time.sleep(LOOK_SECONDS)
            if live and live.running:
                self._follow(live.running)
            elif stored := self.service.chat(visit):
                reply = live.turn.reply if live else stored.branch[-1].reply  # it has ended already
                if reply.error:
                    raise RequestError(reply.error)
                self.tell("answer", reply.answer)
                self.tell("end")
                self._tell_checks(reply)
        finally:
            self.service.replies.end(visit.chat)

    def latest_chat(self) -> list[Any] | None:
        """Its id, and each question with its answer."""
        listed = max(self.service.kept.listed("", most=1000), key=lambda chat: chat.updated, default=None)
        chat = listed and self.service.kept.chat("", listed.id)
        return [chat.id, [[turn.question, turn.reply.answer] for turn in chat.branch]] if chat else None

    def _follow(self, loop: ToolLoop) -> None:
        try:
            for seen in loop.reply.seen:
                self.tell("result", f"{seen.model} saw in {seen.label}", seen.text)
            for happening in loop:
                match happening:
                    case Stream():
                        self._pass_on(happening)
                    case Asking(call, tool):
                        loop.decide(call.id, self.tell("asking", call.name, call.arguments, tool.server))
                    case Result(outcome=outcome, text=text):
                        self.tell("result", outcome, text)
            finished = loop.result().finished
        finally:
            loop.stop()
        self.tell("end")
        for note in (*finished.notes, *(["The reply reached the token limit."] * (finished.reason == "length"))):
            self.tell("note", note)
        self._tell_checks(loop.reply)

    def _tell_checks(self, reply: SavedReply) -> None:
        for line in dict.fromkeys((verdict(words, check), check.found) for words, check in reply.checks):
            self.tell("check", *line)

    def _pass_on(self, stream: Stream) -> None:
        # While the model writes a call there are no events, and only telling something shows that the command has gone.
        for event in stream.follow(STILL_THERE_SECONDS, lambda: self.tell("waiting")):
            match event:
                case Reasoning(text) | Answer(text):
                    self.tell("answer" if isinstance(event, Answer) else "thought", text)
                case ToolCall(name, arguments):
                    self.tell("call", name, arguments)
                case Progress():
                    self._report(event)

    def _project(self, name: str) -> Project:
        return self.projects.refreshed(self.projects.named(LOCAL, name))

    def list_projects(self) -> list[list[Any]]:
        return [[own.name, self.projects.indexer.status(own).files, own.folders] for own in self.projects.of(LOCAL)]

    def add_to_project(self, name: str, paths: Sequence[str], instructions: str | None) -> dict[str, Any]:
        """Returns when all is indexed that can be."""
        projects = self.projects
        files = [Path(path) for path in paths if Path(path).is_file()]
        folders = [path for path in paths if Path(path) not in files]
        is_made = bool(paths or instructions) and not projects.find(LOCAL, name)
        project = projects.create(LOCAL, name, folders) if is_made else projects.named(LOCAL, name)
        for folder in folders:
            project = projects.add_folder(project, folder)
        for file in files:
            projects.add_file(project, file)
        if instructions is not None:
            project = projects.change(project, instructions=instructions)
        status = projects.indexer.catch_up(project, self._report)
        if projects.indexer.lacks_a_model(project) and not self.manager.status.model:  # the default one may serve
            with suppress(LoadError):
                self._source()
                status = projects.indexer.catch_up(project, self._report)
        return vars(status) | {"problems": projects.problems(project)}

    def remove_from_project(self, name: str, given: str, whole: str) -> None:
        project = self.projects.named(LOCAL, name)
        self.projects.remove(project, whole if whole in project.folders else given)

    def delete_project(self, name: str) -> None:
        project = self.projects.named(LOCAL, name)
        self.running.delete_project(project) if self.running else self.projects.delete(project)

    def search(self, project: str, query: str, most: int, within: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """With `within`, only in those folders."""
        found = self._project(project)
        folders = None if within is None else list(map(Path, within))
        if folders is not None and not any(
            Path(own).is_relative_to(folder) or folder.is_relative_to(own)
            for own in found.folders
            for folder in folders
        ):
            raise RequestError(
                f"{found.name} lies outside the folders that Mull may read: add --project {found.name!r}."
            )
        if CHAT in (self.manager.settings.embedding_model, self.manager.settings.rerank_model):
            self._source()
        results = self.projects.search(found, query, most, self._report, within=folders)
        for note in results.notes:
            self.tell("note", note)
        return [hit.as_json() for hit in results.hits]

    def transcribe(
        self, file: Any, form: str, language: str | None = None, translate: bool = False, **part: Any
    ) -> str:
        """`form` is text, timed, srt or vtt."""
        sound = _part_of(_attachments([file])[0], **part)
        if contents_of(sound).kind not in ("sound", "clip") or open_sound(sound) is None:
            raise MediaError(f"{sound.name} has no sound that Mull can decode: name a recording or a video.")
        (heard,) = self._transcripts(Hints(language, translates=translate)).heard([sound], self._report)
        if heard.speech and heard.speech.problem:
            raise MediaError(heard.speech.problem)
        speech = Speech(tuple(lines_of(heard)))
        if form in ("srt", "vtt"):
            return write_subtitles(speech, form)
        return f"{transcript(speech.lines) if form == 'timed' else speech.text}\n"

    def look(self, file: Any, question: str, **part: Any) -> str:
        whole = _part_of(_attachments([file])[0], **part)
        contents = contents_of(whole)
        pictures = pictures_in(whole.but(form="pictures") if contents.kind == "pages" else whole)
        pictures = pictures or [own for own in parts_of(whole) if isinstance(own, Attachment)]
        if not 0 < len(pictures) <= MAX_PICTURES:
            cure = f"choose up to {MAX_PICTURES} pages" if pictures else "read or transcribe it"
            raise MediaError(f"{whole.name} has {len(pictures)} pictures to look at: {cure}.")
        answers = [self._seen(picture, question) for picture in pictures]
        labelled = (f"{label_of(picture)}: {answer}" for picture, answer in zip(pictures, answers, strict=True))
        return answers[0] if len(answers) == 1 else "\n\n".join(labelled)

    def read(self, file: Any, **part: Any) -> str:
        """A scan or a drawing is read by the model that sees. A long document ends with a word on what is left."""
        whole = _part_of(_attachments([file])[0], **part)
        contents = contents_of(whole)
        if contents.kind in ("sound", "clip"):
            return self.transcribe(file, "timed", **part)
        numbers, texts, looks = list(contents.sections), list[str](), 0
        for done, piece in enumerate([whole.but(pages=(number,), max_pictures=0) for number in numbers] or [whole]):
            if done and (sum(map(len, texts)) > MAX_READ_CHARACTERS or looks >= MAX_PICTURES):
                return "".join(
                    [*texts, f"\n(Left out for length: {named(numbers[done:], contents.unit)}. Ask for them.)"]
                )
            parts = parts_of(piece)
            looks += sum(isinstance(own, Attachment) for own in parts)
            texts += [own if isinstance(own, str) else self._seen(own, "") + "\n" for own in parts]
        return "".join(texts)

    def _seen(self, picture: Attachment, question: str) -> str:
        """A default model is loaded only if it was named, or if none on this machine sees."""
        manager, source = self.manager, ""
        if manager.settings.vision_model in (None, NONE) and (self.model or manager.eyes.source() is None):
            with (lease := manager.lease(self._source(), self._report, fetch=True)) as engine:
                source = lease.source if engine.info.sees else ""
        question = question.strip() or usual_question(picture)
        return manager.eyes.look(picture, question, Request(), self._report, source=source).text


def _options(system: str, think: bool, budget: int, max_tokens: int | None, look_again: bool) -> TurnOptions:
    settings = Request(stopping=Stopping(max_tokens=max_tokens))
    return TurnOptions(system, think, budget, settings=settings, look_again=look_again)


def _attachments(files: Sequence[dict[str, Any]]) -> list[Attachment]:
    """Each has a whole `path`, and perhaps an `encoding` and a `name`. A wrong one shows before any wait."""
    found = [named_file(file["path"], file.get("encoding")) for file in files]
    found = [replace(own, name=file.get("name") or own.name) for own, file in zip(found, files, strict=True)]
    for attachment in found:
        contents_of(attachment)
    return found


def _part_of(
    file: Attachment, pages: str = "", start: str = "", end: str = "", region: Sequence[int] = ()
) -> Attachment:
    """A region is [left, top, right, bottom], each from 0 to 1000."""
    if pages:
        file = file.but(pages=read_pages(pages))
    if start or end:
        file = file.but(span=(read_time(start or "0"), read_time(end) if end else contents_of(file).duration))
    if region:
        if contents_of(file).kind == "pages" and len(contents_of(file).sections) == 1:
            file = file.but(page=next(iter(contents_of(file).sections)), pages=None)
        if (contents := contents_of(file)).kind != "picture" or not contents.size:
            raise MediaError("A region is of a picture, or of one page: name one.")
        file = file.but(
            region=tuple(round(edge * side / 1000) for edge, side in zip(region, 2 * [*contents.size], strict=True))
        )
    return file
