"""From a case and a variant to a turn that can be started."""

from dataclasses import dataclass, field, replace
from typing import Any

from core.bench.extraction.asking import table_prompt, table_schema
from core.bench.extraction.columns import parse_columns
from core.bench.inputs import Inputs, Task
from core.bench.records import RunPlan
from core.bench.variant import Variant
from core.conversation.pending import PendingTurn
from core.engine.manager import ModelManager
from core.prompt.segments import Preview
from core.request.errors import SettingError
from core.request.progress import silent
from core.speech.transcripts import Transcripts
from core.tools.approval import Approval
from core.tools.servers import Servers


@dataclass(frozen=True)
class Asker:
    """Who asks a run's questions, and of what. Nobody is there to approve a tool, so only --allow-tool does."""

    manager: ModelManager
    owner: str = ""
    servers: Servers = field(default_factory=Servers)

    def turn(self, inputs: Inputs, task: Task, variant: Variant, **request_fields: Any) -> PendingTurn:
        if variant.tools and not self.servers.entries:
            raise SettingError("tools", "there are no MCP servers: name some with --mcp, or switch it off.")
        question = variant.asking(task.case.question)
        if task.case.columns:
            columns = parse_columns(task.case.columns)
            question = table_prompt(columns, question)
            variant = variant.model_copy(update={"json_schema": table_schema(columns)})
        options = variant.options(owner=self.owner, **request_fields)
        return PendingTurn(
            options=options if variant.tools else replace(options, tools_off=frozenset(self.servers.entries)),
            earlier=inputs.history(task),
            last=inputs.question(task, question),
            transcripts=Transcripts(
                self.manager.listener, self.owner, hears_clips=not self.manager.settings.no_listening
            ),
            servers=self.servers,
            approval=Approval(self.servers.settings.allow_tool),
            drops_old_turns=False,
        )

    def preview(self, plan: RunPlan, *, confined: bool = False) -> Preview:
        """Of the first case under the first variant, made by the steps that a run takes."""
        engine = self.manager.engine
        inputs = Inputs.of(plan, confined=confined)
        variant = plan.to_run[0].complete(engine.info, self.manager.status.source, media=plan.has_files)
        turn = self.turn(inputs, inputs.tasks(plan)[0], variant)
        return engine.preview(turn.made_ready(silent).first_request(engine))
