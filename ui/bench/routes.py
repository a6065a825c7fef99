"""The Bench tab's routes."""

from collections.abc import AsyncIterator

from fastapi import Depends
from starlette.routing import BaseRoute, Mount

from core.bench.wording import without_folders
from core.request.errors import MullError
from ui.bench.bench import Bench
from ui.bench.grid import GridRoutes
from ui.bench.runs import RunRoutes
from ui.bench.suites import SuiteRoutes
from ui.common.service import service


def bench_routes(bench: Bench) -> list[BaseRoute]:
    app = service()
    dependencies = [] if bench.policy.own_machine else [Depends(_refusals_without_folders)]
    app.include_router(RunRoutes(bench).router(), dependencies=dependencies)
    app.include_router(SuiteRoutes(bench).router(), dependencies=dependencies)
    app.include_router(GridRoutes(bench).router(), dependencies=dependencies)
    return [Mount("/page/bench", app)]


async def _refusals_without_folders() -> AsyncIterator[None]:
    try:
        yield
    except MullError as error:
        raise MullError(without_folders(str(error))) from error
