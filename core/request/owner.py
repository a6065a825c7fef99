"""Whose request it is."""

import hashlib
from typing import Self


class Owner(str):
    """The key under which someone's chats, files, runs and cached prompts are kept, and what is known of them.

    It is a `str`, because the key is stored, and because a program may give any text as a request's owner.
    """

    address: str | None = None
    """On a public server, all owners at one network address share an hourly quota."""
    is_shared: bool = False
    """Whether several people may be behind it. They must then get no prompt cache, which they would share too."""

    @classmethod
    def of_user(cls, account_id: str) -> Self:
        return cls(f"user:{account_id}")

    @classmethod
    def of_api_key(cls, key: bytes) -> Self:
        return cls(f"key:{hashlib.sha256(key).hexdigest()[:32]}")

    @classmethod
    def of_visitor(cls, address: str, visitor_id: str) -> Self:
        """One browser on a public server."""
        owner = cls(f"visitor:{visitor_id}")
        owner.address = address
        return owner

    @classmethod
    def of_address(cls, address: str) -> Self:
        """Whoever calls a public server's API from this address, without a key."""
        owner = cls(f"address:{address}")
        owner.address = address
        owner.is_shared = True
        return owner


LOCAL = Owner("")
"""The one user of a server that has neither sign-in nor visitors."""


def as_owner(owner: str) -> Owner:
    return owner if isinstance(owner, Owner) else Owner(owner)
