"""The people who may sign in, in `MULL_HOME/users.json`. Passwords are kept as scrypt hashes."""

import hashlib
import re
import secrets
import unicodedata
from typing import Literal

from pydantic import BaseModel, Field

from core.errors import RequestError
from core.jsonfile import JsonFile

LEAST_PASSWORD = 8


class Account(BaseModel):
    salt: str  # new with each password, so it also tells a sign-in from before a change
    hashed: str


class Accounts(BaseModel):
    format: Literal[1] = 1
    secret: str = Field(default_factory=secrets.token_hex)  # signs the cookies
    users: dict[str, Account] = {}


_FILE = JsonFile("users.json", Accounts, "nobody can sign in")
read_accounts = _FILE.read


def set_password(name: str, password: str) -> bool:
    """Whether the user is new."""
    if not re.fullmatch(r"[\w.@+-]{1,64}", name := folded(name)):
        raise RequestError("A name has up to 64 letters, digits and . @ + - _, and no spaces: choose another.")
    if len(password) < LEAST_PASSWORD:
        raise RequestError(f"A password has at least {LEAST_PASSWORD} characters: choose a longer one.")
    with _FILE.changing() as accounts:
        new, salt = name not in accounts.users, secrets.token_hex(16)
        accounts.users[name] = Account(salt=salt, hashed=_hashed(password, salt))
    return new


def remove_user(name: str) -> None:
    with _FILE.changing() as accounts:
        if not accounts.users.pop(folded(name), None):
            raise RequestError(f"There is no user {name}: `mull users` lists them.")


def verified(name: str, password: str) -> str | None:
    """The name as it is kept. An unknown one takes as long as a wrong password."""
    account = read_accounts().users.get(name := folded(name), Account(salt="", hashed=""))
    return name if secrets.compare_digest(_hashed(password, account.salt), account.hashed) else None


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name.strip()).casefold()


def _hashed(password: str, salt: str) -> str:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")
    return hashlib.scrypt(typed, salt=salt.encode(), n=2**14, r=8, p=5).hex()
