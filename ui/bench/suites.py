"""The Bench tab's routes for suites."""

import hashlib
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Annotated, Any

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, Field

from core.errors import MediaError, RequestError
from core.trials.exports import zip_suite
from core.trials.inputs import Inputs, files_in
from core.trials.suites import cases_of
from core.trials.workshop import Suite
from ui.bench.bench import Bench
from ui.common.service import Owner, download


class Edited(BaseModel):
    name: str = Field(max_length=200)
    cases: list[dict[str, str | None]]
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
        return [{"tray": tray, "name": suite.name} for tray, suite in self.bench.shop(owner).suites().items()]

    def add(self, owner: Owner, example: Annotated[bool, Body(embed=True)] = False) -> str:
        shop = self.bench.shop(owner)
        if example:
            return shop.add_example()
        taken = {suite.name for suite in shop.suites().values()}
        name = next(name for number in count(1) if (name := f"Suite {number}") not in taken)
        shop.save_suite(tray := shop.new_tray(), Suite(name=name, cases=[]))
        return tray

    def take_in(self, owner: Owner, tray: str) -> None:
        self.bench.shop(owner).import_suite(tray)

    def read(self, owner: Owner, tray: str) -> dict[str, Any]:
        shop = self.bench.shop(owner)
        suite, inputs, missing = shop.suite(tray), Inputs(shop.tray(tray), confined=not self.bench.own_machine), []
        for number, case in enumerate(suite.cases, 1):
            try:
                inputs.named(case.file)
            except MediaError as error:
                missing.append(f"Case {number}: {error}")
        missing[3:] = [f"And {len(missing) - 3:,} more."] * (len(missing) > 3)
        files = files_in(shop.tray(tray))
        return {
            "name": suite.name,
            "cases": suite.cases,
            "files": files,
            "missing": missing,
            "revision": _revision(suite),
        }

    def save(self, owner: Owner, tray: str, edited: Edited) -> dict[str, Any]:
        """Cases that are not whole yet are no failure of the call: the page keeps them, and says what they lack."""
        shop = self.bench.shop(owner)
        if edited.revision != _revision(shop.suite(tray)):
            raise RequestError("This suite was changed elsewhere, so these edits were not saved: choose it again.")
        try:
            cases = cases_of((f"Case {number}", fields) for number, fields in enumerate(edited.cases, 1))
        except ValueError as error:
            return {"problem": f"{error}.", "missing": [], "revision": edited.revision}
        shop.save_suite(tray, Suite(name=edited.name.strip() or "Untitled", cases=cases))
        return self.read(owner, tray)

    def delete(self, owner: Owner, tray: str) -> None:
        if (name := self.bench.running(owner)) and self.bench.run(owner, name).plan.suite == tray:
            raise RequestError("This suite is running: stop it first.")
        self.bench.shop(owner).delete_suite(tray)

    def export(self, owner: Owner, tray: str) -> Response:
        suite, folder = self.bench.shop(owner).suite(tray), self.bench.shop(owner).tray(tray)
        return download(f"{suite.name}.zip", partial(zip_suite, suite.cases, folder))


def _revision(suite: Suite) -> str:
    return hashlib.sha256(suite.model_dump_json().encode()).hexdigest()
