"""The API as routes that any Starlette application can carry."""

import contextlib
import secrets
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from starlette.routing import Route

from core.engine.host import Host
from core.errors import RequestError
from core.media.urls import UrlReader
from core.reply.tools import MOST_DEPTH, too_deep
from core.settings import ServerSettings
from ui.api.errors import handle_errors
from ui.api.llama import LlamaApi
from ui.api.openai import OpenAiApi
from ui.api.relevance import RelevanceApi
from ui.api.rtp import RtpApi


async def _check_depth(connection: Request) -> None:
    with contextlib.suppress(ValueError, RecursionError):  # a body that is no JSON is reported as such
        if too_deep(await connection.json()):
            raise RequestError(f"The body is nested more than {MOST_DEPTH} deep: flatten it.")


def api_routes(host: Host, settings: ServerSettings) -> list[Route]:
    api = FastAPI(
        title="Mull", openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None
    )  # those load outside scripts
    handle_errors(api)

    async def check_key(authorization: Annotated[str, Header(include_in_schema=False)] = "") -> None:
        sent = authorization.partition(" ")[2].strip()
        if settings.api_key and not secrets.compare_digest(sent.encode("latin-1"), settings.api_key.encode()):
            raise HTTPException(401, "The API key is missing or wrong: send it as `Authorization: Bearer KEY`.")

    @api.get("/health")
    @api.get("/v1/health")
    async def health() -> dict[str, str]:
        _ = host.engine  # raises until there is one
        return {"status": "ok"}

    urls = UrlReader(settings.media_folder, settings.allow_private_urls)
    routers = [kind(host, urls).router() for kind in (OpenAiApi, LlamaApi, RtpApi, RelevanceApi)]
    for router in routers:  # naming the failures keeps FastAPI from describing a 422, which is never sent
        api.include_router(
            router,
            dependencies=[Depends(check_key), Depends(_check_depth)],
            responses={"4XX": {"description": "Refused"}},
        )
    paths = {route.path for router in routers for route in router.routes if isinstance(route, Route)}
    return [Route(path, api) for path in ("/health", "/v1/{rest:path}", *sorted(paths))]
