"""The API as one application. Keys and sizes are checked before it, by `ui/access`."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

import anyio
from fastapi import Depends, FastAPI, Request, Response
from fastapi.routing import iter_route_contexts
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from core.engine.manager import ModelManager
from core.engine.wrappers import Metrics
from core.media.urls import UrlReader
from core.model_store.downloads import Downloads
from core.projects.service import Projects
from core.reply.tools import too_deep
from core.request.errors import RequestError, UnavailableError, UnsupportedError
from core.sharing.policy import Policy
from core.system.settings import ServerSettings
from ui.api.anthropic.routes import AnthropicApi
from ui.api.audio import TRANSCRIPTIONS, TRANSLATIONS, AudioApi
from ui.api.llama import LlamaApi
from ui.api.naming import MAX_WAITING
from ui.api.ollama import OllamaApi
from ui.api.openai import OpenAiApi
from ui.api.projects import projects_router
from ui.api.relevance import RelevanceApi
from ui.api.responses.routes import ResponsesApi
from ui.api.responses.store import ResponseStore
from ui.api.rtp import RtpApi
from ui.api.wire import OLLAMA_PATH, TOO_DEEP, handle_errors

KEYLESS = ("/health", "/v1/health", "/v1/openapi.json")
TAKES_FORMS = (TRANSCRIPTIONS, TRANSLATIONS)


async def _check_depth(connection: Request) -> None:
    if connection.scope["path"] in TAKES_FORMS:
        return
    with contextlib.suppress(ValueError, RecursionError):  # a body that is no JSON is reported as such
        if too_deep(await connection.json()):
            raise RequestError(TOO_DEEP)


async def _closed_to_the_public() -> None:
    raise UnsupportedError("A public server neither embeds nor ranks, nor transcribes: for that, run your own Mull.")


def api_app(
    manager: ModelManager,
    settings: ServerSettings,
    policy: Policy,
    metrics: Metrics,
    downloads: Downloads,
    projects: Projects,
) -> FastAPI:
    # The pages at /docs and /redoc load outside scripts.
    api = FastAPI(title="Mull", openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None, redirect_slashes=False)
    handle_errors(api, own_machine=policy.own_machine)
    api.state.manager, api.state.waiting = manager, anyio.CapacityLimiter(MAX_WAITING)
    api.state.projects = projects

    @api.get("/health")
    @api.get("/v1/health")
    async def health() -> dict[str, str]:
        await asyncio.to_thread(manager.check)  # not on the threads that requests may all have taken
        return {"status": "ok"}

    @api.get("/metrics", include_in_schema=False)
    async def numbers() -> Response:
        try:
            await health()
            metrics.ready.set(1)
        except UnavailableError:
            metrics.ready.set(0)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    urls = partial(UrlReader, settings.media_folder, settings.allow_private_urls, not policy.follows_urls)
    ollama = OllamaApi(manager, urls, downloads if policy.own_machine else None)
    routers = [
        ollama.router(),
        OpenAiApi(manager, urls).router(),
        ResponsesApi(manager, urls, ResponseStore(policy.idle_seconds)).router(),
        AnthropicApi(manager, urls).router(),
        LlamaApi(manager, urls, metrics).router(),
        RtpApi(manager, urls).router(),
        projects_router(),
    ]
    of_other_models = [RelevanceApi(manager, urls).router(), AudioApi(manager).router(), ollama.embedding_router()]
    for router in (*routers, *of_other_models):
        is_closed = router in of_other_models and not policy.serves_other_models
        api.include_router(
            router,
            dependencies=[*([Depends(_closed_to_the_public)] if is_closed else []), Depends(_check_depth)],
            responses={"4XX": {"description": "Refused"}},  # or FastAPI would describe a 422, which is never sent
        )
    return api


def paths_of(api: FastAPI) -> Callable[[str], bool]:
    paths = {route.path for route in iter_route_contexts(api.routes)}
    return lambda path: path in paths or path.startswith(("/v1/", f"{OLLAMA_PATH}/"))
