"""Mull from Python.

print(mull.ask("What is this?", "cat.jpg"))

Everything in `core.__all__` is here too, for whoever builds a `Request` themselves.
"""

from core import *  # noqa: F403
from core import VERSION
from core import __all__ as _of_core
from mull.chat import Chat, Response, ask, search, stream, unload

__version__ = VERSION
__all__ = ["Chat", "Response", "ask", "search", "stream", "unload"]
__all__ += _of_core
