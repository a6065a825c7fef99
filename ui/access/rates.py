"""How often an address may do something."""

import math
import time

from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from starlette.exceptions import HTTPException


class Rate:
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
