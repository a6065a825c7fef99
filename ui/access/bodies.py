"""Hold a request's body to a size, before anything parses it."""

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
