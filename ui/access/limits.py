"""Limits on HTTP requests: how large, and how often."""

import math
import time

from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive

MAX_VALUES = 500_000  # each takes up to 30 times its bytes once it is parsed


def limited(request: Request, most: int) -> Receive:
    """A body that declares its length is refused unread."""
    count = 0

    def check(size: int) -> None:
        if size > most:
            raise HTTPException(413, f"This is over {most / 10**6:,g} MB, which is this server's limit: send less.")

    async def receive() -> Message:
        nonlocal count
        message = await request.receive()
        check(count := count + len(message.get("body", b"")))
        return message

    check(int(request.headers.get("content-length", 0)))
    return receive


async def read_body(request: Request, most: int) -> bytes:
    pieces = []
    values = 0
    async for piece in Request(request.scope, limited(request, most)).stream():
        pieces.append(piece)
        if (values := values + sum(map(piece.count, b",[{"))) > MAX_VALUES:
            raise HTTPException(413, f"The body has over {MAX_VALUES:,} commas and brackets: send it in parts.")
    return b"".join(pieces)


def replaying(request: Request, body: bytes) -> Receive:
    """Gives the body that was read, and then waits for the client to leave."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive


class Rate:
    """How often an address may do something."""

    def __init__(self, rate: str, what: str, unit: int = 1) -> None:
        """As in `Rate("10 per minute", "tries")`. Costs are counted in parts of which `unit` make one."""
        self._rate = parse(rate)
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self._rate.amount *= unit
        self._limit = rate.replace(" per ", f" {what} per ")

    def take(self, who: str, cost: int = 1) -> None:
        if not self._limiter.test(self._rate, who, cost=cost) or not self._limiter.hit(self._rate, who, cost=cost):
            seconds = max(math.ceil(self._limiter.get_window_stats(self._rate, who).reset_time - time.time()), 1)
            message = f"This server takes {self._limit}: try again in {math.ceil(seconds / 60)} min."
            raise HTTPException(429, message, {"Retry-After": str(seconds)})

    def clear(self, who: str) -> None:
        self._limiter.clear(self._rate, who)
