"""The Bench tab's routes."""

from starlette.routing import BaseRoute, Mount

from ui.bench.bench import Bench
from ui.bench.runs import RunRoutes
from ui.bench.suites import SuiteRoutes
from ui.common.service import service


def bench_routes(bench: Bench) -> list[BaseRoute]:
    app = service()
    app.include_router(RunRoutes(bench).router())
    app.include_router(SuiteRoutes(bench).router())
    return [Mount("/page/bench", app)]
