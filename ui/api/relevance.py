"""Embeddings and reranking, in OpenAI's and llama.cpp's shapes."""

import base64
from collections.abc import Generator
from contextlib import closing
from typing import Literal, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import iterate_in_threadpool, run_in_threadpool
from pydantic import AliasChoices, Field

from core.request.errors import RequestError, SettingError
from core.request.events import silent
from core.request.groups import Pooling
from ui.api import reports
from ui.api.bodies import Body
from ui.api.media import Api
from ui.api.messages import Prompts, read_prompts
from ui.api.wire import Json, Many, respond

T = TypeVar("T")
MAX_INPUTS = 2048
MAX_UNPOOLED = 16


class Embed(Body):
    input: Prompts = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, ge=1, description="Keep this many first numbers.")
    pooling: Pooling | None = Field(default=None, description="In place of `--pooling`.")
    embd_normalize: int = Field(
        default=2, ge=-1, le=100, description="-1 is none; 0 makes the largest 32760; any other is that p-norm."
    )

    def written(self, vector: np.ndarray, *, pooled: bool) -> list[float] | str:
        if (self.dimensions or 0) > len(vector):
            raise SettingError("dimensions", f"this model's vectors have {len(vector)}: ask for at most that.")
        kept = vector[: self.dimensions].astype(np.float64)
        if pooled and self.embd_normalize >= 0 and (largest := np.abs(kept).max()):
            kept /= largest  # first, so that a high power cannot overflow
            kept *= 1 / np.linalg.norm(kept, self.embd_normalize) if self.embd_normalize else 32760
        numbers = kept.astype("<f4")
        return base64.b64encode(numbers.tobytes()).decode() if self.encoding_format == "base64" else numbers.tolist()


class Rerank(Body):
    query: str
    documents: Many[str] | None = Field(default=None, min_length=1, max_length=MAX_INPUTS)
    texts: Many[str] | None = Field(
        default=None, min_length=1, max_length=MAX_INPUTS, description="In place of `documents`, for a bare list."
    )
    top_n: int | None = Field(default=None, ge=1)
    return_text: bool | None = None


class RelevanceApi(Api):
    def router(self) -> APIRouter:
        router = APIRouter()
        for path in ("/embedding", "/embeddings"):
            router.post(path)(self.embed)
        router.post("/v1/embeddings")(self.embed_for_openai)
        for path in ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking"):
            router.post(path)(self.rerank)
        return router

    async def embed(self, body: Embed, connection: Request) -> Response:
        _, found = await embedded(self, body, connection, pooled=False)
        return respond([{"index": n, "embedding": rows, **reports.notes(body)} for n, (rows, _) in enumerate(found)])

    async def embed_for_openai(self, body: Embed, connection: Request) -> Response:
        name, found = await embedded(self, body, connection, pooled=True)
        data = [{"object": "embedding", "index": n, "embedding": rows[0]} for n, (rows, _) in enumerate(found)]
        return respond({"object": "list", "model": name, "data": data, **_usage(found), **reports.notes(body)})

    async def rerank(self, body: Rerank, connection: Request) -> Response:
        if (body.documents is None) == (body.texts is None):
            raise SettingError("documents", "send either documents or texts, as a list of strings.")
        ranker = await run_in_threadpool(self.manager.encoders.ranker, connection.state.owner, silent, body.model or "")
        texts = body.documents or body.texts or []
        found = await _collected(ranker.rank(body.query, texts), connection)
        key = "score" if body.texts else "relevance_score"
        results = [
            {"index": n, key: found[n][0], **({"text": texts[n]} if body.return_text else {})}
            for n in sorted(range(len(found)), key=lambda n: -found[n][0])[: body.top_n]
        ]
        if body.texts:
            return respond([result | reports.notes(body) for result in results])
        return respond(
            {"model": ranker.name, "object": "list", **_usage(found), "results": results, **reports.notes(body)}
        )


async def embedded(
    api: Api, body: Embed, connection: Request, *, pooled: bool, cut: bool = False
) -> tuple[str, list[tuple[list[list[float] | str], int]]]:
    """The embedder's name; and for each input, its vectors and its tokens."""
    pooling = body.pooling or api.manager.settings.pooling
    if pooled and pooling == "none":
        raise SettingError("pooling", "this route gives one vector for an input: choose another, or /embeddings.")
    embedder = await run_in_threadpool(api.manager.encoders.embedder, connection.state.owner, silent, body.model or "")

    def work() -> Generator[tuple[list[list[float] | str], int]]:
        inputs = read_prompts(body.input, api.urls(), "input", MAX_UNPOOLED if pooling == "none" else MAX_INPUTS)
        with closing(embedder.embed(inputs, pooling, cut=cut)) as found:
            for rows, tokens in found:
                yield [body.written(row, pooled=pooling != "none") for row in rows], tokens

    return embedder.name, await _collected(work(), connection)


async def _collected(work: Generator[T], connection: Request) -> list[T]:
    """A client that leaves ends the work, after the input at hand."""
    results = []
    with closing(work):
        async for result in iterate_in_threadpool(work):
            if await connection.is_disconnected():
                raise RequestError("The client left.")
            results.append(result)
    return results


def _usage(found: list[tuple[T, int]]) -> Json:
    tokens = sum(count for _, count in found)
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
