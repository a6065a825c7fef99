"""What a reply says besides its text, in any protocol: counts, timings, notes, and the numbers that were asked for."""

import math
import uuid
from collections.abc import Sequence
from statistics import fmean

from core.engine.base import Engine, Reply
from core.request.events import Finished, Token, ToolCall
from ui.api.bodies import Body, Generation, Watched
from ui.api.replies import ReplyPiece
from ui.api.wire import Json, encoded


def usage(finished: Sequence[Finished], per_prompt: int) -> Json:
    """A prompt counts once, however many replies it had."""
    every = [ending.usage for ending in finished]
    read = sum(counts.prompt_tokens for counts in every[::per_prompt])
    written = sum(counts.completion_tokens for counts in every)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(counts.cached_tokens for counts in every[::per_prompt])},
        "completion_tokens_details": {"reasoning_tokens": sum(counts.reasoning_tokens for counts in every)},
    }


def timings(finished: Finished) -> Json:
    """Under llama.cpp's names."""
    counts = finished.usage
    seconds = finished.timings
    read = counts.prompt_tokens - counts.cached_tokens
    report: Json = {
        "cache_n": counts.cached_tokens,
        "draft_n": counts.drafted_tokens,
        "draft_n_accepted": counts.accepted_tokens,
    }
    for name, count, speed, taken in (
        ("prompt", read, read / seconds.prompt if seconds.prompt else 0.0, seconds.prompt),
        ("predicted", counts.completion_tokens, finished.tokens_per_second, seconds.decode),
    ):
        report |= {f"{name}_n": count, f"{name}_ms": 1000 * taken}
        report |= {f"{name}_per_token_ms": 1000 / speed if speed else 0.0, f"{name}_per_second": speed}
    return report


def watched(body: Watched, step: ReplyPiece) -> Json:
    """What llama.cpp adds to a chunk for a client that asks to watch."""
    if progress := step.progress:
        counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
        return {"prompt_progress": counts | {"time_ms": round(1000 * progress.seconds)}}
    return {"timings": timings(step.pace.so_far())} if body.timings_per_token and step.pace else {}


def notes(body: Body, finished: Sequence[Finished] = ()) -> Json:
    engines = (
        note.partition(" ") for ending in finished for note in ending.notes
    )  # which may begin with a setting's name
    found = list(dict.fromkeys([*body.notes, *(f"{body.sent_as(first)} {rest}" for first, _, rest in engines)]))
    return {"notes": found} if found else {}


def report(body: Generation, replies: Sequence[Reply]) -> Json:
    """For the routes that are not RTP-LLM's own. Its numbers come as they do in its chat replies."""
    found = {"timings": timings(replies[0].finished), **notes(body, [reply.finished for reply in replies])}
    if asked := merged([outputs(body, reply.tokens, reply.finished) for reply in replies], listed=len(replies) > 1):
        found["extra_outputs"] = asked
    returns = body.settings.returns
    wants_probabilities = returns.return_cum_log_probs or returns.return_softmax_probs
    if wants_probabilities or body.extra_configs or body.gen_timeline or body.custom_prop:
        each = [aux_info(body, reply.tokens, reply.finished) for reply in replies]
        found["aux_info"] = each if len(each) > 1 else each[0]
    return found


def outputs(body: Generation, tokens: Sequence[Token], finished: Finished | None) -> Json:
    found: Json = {name: vector.tolist() for token in tokens[-1:] for name, vector in token.vectors.items()}
    if body.settings.returns.return_output_ids:
        found["output_ids"] = [token.id for token in tokens]
    if finished and body.settings.returns.return_input_ids:
        found["input_ids"] = list(finished.prompt.ids)
    if finished and body.settings.returns.calculate_loss:
        losses = [-(token.logprob or 0) for token in finished.prompt.scored]
        found["loss"] = (
            losses if body.settings.returns.calculate_loss == 2 else math.exp(min(fmean(losses or [0]), 700))
        )
    return found


def merged(each: Sequence[Json], *, listed: bool) -> Json:
    """Several replies' outputs as lists. Ids are lists of lists even for one."""
    names = dict.fromkeys(name for result in each for name in result)
    return {
        name: [result.get(name) for result in each] if listed or name.endswith("_ids") else each[0][name]
        for name in names
    }


def aux_info(body: Generation, tokens: Sequence[Token], finished: Finished | None) -> Json:
    logprobs = [token.logprob or 0 for token in tokens]
    found: Json = {"output_len": len(tokens)}
    if body.settings.returns.return_cum_log_probs:
        found["cum_log_probs"] = [sum(logprobs)]
    if body.settings.returns.return_softmax_probs:
        found["softmax_probs"] = list(map(math.exp, logprobs))
    if body.custom_prop is not None:
        found["custom_prop"] = body.custom_prop
    if finished is None:
        return found
    counts = finished.usage
    seconds = finished.timings
    first = 1000 * seconds.first_token
    read = 1000 * seconds.prompt
    written = 1000 * seconds.decode
    if body.gen_timeline:
        phases = (("wait", 0, first - read), ("prompt", first - read, read), ("write", first, written))
        found["timeline"] = [{"phase": name, "start_ms": start, "ms": taken} for name, start, taken in phases]
    return found | {
        "input_len": counts.prompt_tokens,
        "output_len": counts.completion_tokens,
        "reuse_len": counts.cached_tokens,
        "wait_time": first - read,
        "first_token_cost_time": first,
        "cost_time": first + written,
        "md5_value": body.config_hash,
    }


def logprob_entry(token: Token, engine: Engine, *, as_probs: bool | None = False) -> Json:
    """As OpenAI's chat and llama.cpp both write it. llama.cpp gives those after sampling `as_probs`."""

    def entry(number: int, logprob: float | None) -> Json:
        piece = token.spelt[number] if token.spelt else engine.tokenizer.piece(number)
        chance = {"prob": math.exp(logprob or 0)} if as_probs else {"logprob": logprob}
        return {"id": number, "token": piece.decode(errors="replace"), "bytes": list(piece), **chance}

    runners_up = [entry(*other) for other in token.top]
    return entry(token.id, token.logprob) | {"top_probs" if as_probs else "top_logprobs": runners_up}


def call_entry(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": encoded(call.arguments).decode()}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
