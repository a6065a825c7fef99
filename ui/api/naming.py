"""The model that a request names, which is held until its response has been sent."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import anyio
from fastapi import Depends, Request

from core.engine.base import Engine
from core.engine.manager import ModelManager
from core.engine.pool import Lease
from core.request.errors import LoadError, RequestError, UnavailableError
from core.request.events import Progress, Report

MAX_WAITING = 1000


def until_disconnected(connection: Request) -> Report:
    """Returns a report that ends the work once the client has left. It must be called on one of FastAPI's threads."""

    def report(_: Progress) -> None:
        if anyio.from_thread.run(connection.is_disconnected):
            raise RequestError("The client closed the connection.")

    return report


async def leased(connection: Request, name: str) -> Lease:
    """Those who wait have threads of their own, or they could take all from the replies that they wait for."""
    manager: ModelManager = connection.app.state.manager

    def wait() -> Lease:
        try:
            return manager.lease(manager.source_named(name), until_disconnected(connection))
        except LoadError as error:
            raise UnavailableError(f"{name or 'The model'} could not be loaded.", advice=error.with_advice) from error

    lease = manager.lease_now() if manager.is_default(name) else None
    connection.state.lease = lease = lease or await anyio.to_thread.run_sync(wait, limiter=connection.app.state.waiting)
    return lease


async def _named_engine(connection: Request) -> AsyncIterator[Engine]:
    name = connection.query_params.get("model", "")
    with contextlib.suppress(ValueError, AttributeError, RecursionError):  # a wrong body is reported as such
        name = (await connection.json()).get("model")
    with await leased(connection, name if isinstance(name, str) else "") as engine:
        yield engine


Named = Annotated[Engine, Depends(_named_engine)]
