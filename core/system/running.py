"""How a command reaches a Mull that is serving: a local socket, whose address and key only this user can read."""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from core.request.errors import MullError, UnavailableError
from core.system.logs import log
from core.system.paths import home, replacing

Tell = Callable[..., Any]
ANSWERED = "asking"  # the one kind of happening to which the command replies


class _Left(BaseException):
    """Ends an errand whose command has gone."""


def _send(connection: Connection, *message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def call(tell: Tell, errand: str, model: str, **arguments: Any) -> Any:
    """Raises `ConnectionError` if no Mull is serving."""
    try:
        found = json.loads((home() / "running.json").read_bytes())
        connection = Client(found["address"], authkey=bytes.fromhex(found["key"]))
    except (OSError, ValueError, KeyError, TypeError, EOFError, AuthenticationError) as error:
        raise ConnectionError from error
    with connection:
        _send(connection, errand, model, arguments)
        while True:
            try:
                kind, *values = json.loads(connection.recv_bytes())
            except (EOFError, OSError) as error:
                raise UnavailableError("The Mull that was answering has stopped: run this again.") from error
            if kind == "returned":
                return values[0]
            if kind == "failed":
                raise MullError(values[0])
            answer = tell(kind, *values)
            if kind == ANSWERED:
                _send(connection, answer)


@contextlib.contextmanager
def taking_errands(errands: Callable[[Tell, str], object]) -> Iterator[None]:
    """An errand is a method of what `errands` makes, from a way to tell of happenings and the model's name."""
    path, key = home() / "running.json", secrets.token_bytes()
    closed = threading.Event()

    def accept() -> None:
        while not closed.is_set():
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                threading.Thread(target=_serve, args=(listener.accept(), errands), name="errand", daemon=True).start()

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # then each command loads a model of its own
            listener = held.enter_context(Listener(authkey=key, backlog=16))
            with replacing(path) as partial:
                partial.touch(0o600)
                partial.write_text(written := json.dumps({"address": listener.address, "key": key.hex()}))
            held.callback(_withdraw, path, written)
            held.callback(closed.set)
            threading.Thread(target=accept, name="errands", daemon=True).start()
        yield


def _withdraw(path: Path, written: str) -> None:
    """Unless a later Mull has put its own address there."""
    with contextlib.suppress(OSError):
        if path.read_text() == written:
            path.unlink()


def _serve(connection: Connection, errands: Callable[[Tell, str], object]) -> None:
    def tell(kind: str, *values: Any) -> Any:
        try:
            _send(connection, kind, *values)
            return json.loads(connection.recv_bytes())[0] if kind == ANSWERED else None
        except (OSError, EOFError) as error:
            raise _Left from error

    with connection, contextlib.suppress(_Left, EOFError):
        errand, model, arguments = json.loads(connection.recv_bytes())
        try:
            tell("returned", getattr(errands(tell, model), errand)(**arguments))
        except MullError as error:
            tell("failed", error.with_advice)
        except Exception as error:
            log.exception("A command failed")
            tell("failed", f"The Mull that is running failed ({type(error).__name__}): its log has the details.")
