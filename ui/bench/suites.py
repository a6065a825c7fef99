"""The Bench tab's routes for suites."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, Field

from core.bench.columns import MAX_CASES
from core.bench.exports import zip_suite
from core.bench.inputs import Inputs, files_in
from core.bench.records import CaseDraft
from core.bench.service import Suite
from core.bench.suites import abridged
from core.request.errors import MediaError, RequestError
from ui.bench.bench import Bench
from ui.common.service import Owner, download


class Edited(BaseModel):
    name: str = Field(max_length=200)
    cases: list[CaseDraft] = Field(max_length=MAX_CASES)
    revision: str


@dataclass(frozen=True)
class SuiteRoutes:
    bench: Bench

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/suites")
        router.add_api_route("", self.listed)
        router.add_api_route("/{tray}", self.read)
        router.add_api_route("/{tray}/export", self.export)
        router.add_api_route("", self.add, methods=["POST"])
        router.add_api_route("/{tray}", self.save, methods=["POST"])
        router.add_api_route("/{tray}/import", self.take_in, methods=["POST"])
        router.add_api_route("/{tray}/delete", self.delete, methods=["POST"])
        return router

    def listed(self, owner: Owner) -> list[dict[str, str]]:
        return [{"tray": tray, "name": suite.name} for tray, suite in self.bench.service(owner).suites().items()]

    def add(self, owner: Owner, example: Annotated[bool, Body(embed=True)] = False) -> str:
        service = self.bench.service(owner)
        if example:
            return service.add_example()
        service.save_suite(tray := service.new_tray(), Suite(name=service.free_name("Suite"), cases=[]))
        return tray

    def take_in(self, owner: Owner, tray: str) -> None:
        self.bench.service(owner).import_suite(tray)

    def read(self, owner: Owner, tray: str) -> dict[str, Any]:
        suite = self.bench.service(owner).suite(tray)
        return {"name": suite.name, "cases": suite.cases} | self._state(owner, tray, suite)

    def save(self, owner: Owner, tray: str, edited: Edited) -> dict[str, Any]:
        """Cases that are not whole yet are saved too, and the reply says what they lack."""
        suite = Suite(name=edited.name.strip() or "Untitled", cases=edited.cases)
        self.bench.service(owner).edit_suite(tray, suite, edited.revision)
        return self._state(owner, tray, suite)

    def _state(self, owner: str, tray: str, suite: Suite) -> dict[str, Any]:
        folder = self.bench.service(owner).tray(tray)
        inputs = Inputs(folder, confined=not self.bench.policy.own_machine)
        problems = []
        missing = []
        used = set()
        try:
            suite.checked()
        except RequestError as error:
            problems.append(str(error))
        for number, case in enumerate(suite.cases, 1):
            try:
                used |= {attachment.source for file in case.files for attachment in inputs.named(file)}
            except MediaError as error:
                missing.append(f"Case {number}: {error}")
        files = files_in(folder)
        return {
            "files": files,
            "unused": [path for path in files if folder / path not in used],
            "problem": "\n".join([*problems, *abridged(missing)]),
            "revision": suite.revision,
        }

    def delete(self, owner: Owner, tray: str) -> None:
        if (name := self.bench.running(owner)) and self.bench.run(owner, name).plan.suite == tray:
            raise RequestError("This suite is running: stop it first.")
        self.bench.service(owner).delete_suite(tray)

    def export(self, owner: Owner, tray: str) -> Response:
        suite = self.bench.service(owner).suite(tray)
        folder = self.bench.service(owner).tray(tray)
        return download(f"{suite.name}.zip", partial(zip_suite, suite.cases, folder))
