"""The people who may sign in, in `MULL_HOME/users.json`. Passwords and session tokens are kept only as hashes."""

import hashlib
import re
import secrets
import time
import unicodedata
from typing import Literal

from pydantic import BaseModel, field_validator, model_validator

from core.request.errors import RequestError
from core.system.files import JsonFile

MIN_PASSWORD = 8
SESSION_SECONDS = 30 * 24 * 3600
MAX_SESSIONS = 100  # of one account; a further sign-in ends the oldest
RESTORABLE_DAYS = 30  # after which all that a removed user had is erased


class Scrypt(BaseModel, frozen=True):
    """The cost at which a password was hashed. The defaults are those of accounts that were stored without one."""

    n: int = 2**14
    r: int = 8
    p: int = 5


COST = Scrypt(n=2**14, r=8, p=5)
"""For new passwords. Raising it leaves the old ones valid."""


class Account(BaseModel):
    id: str = ""
    """What the account's chats are kept under. No later account of the same name gets it."""
    salt: str
    hashed: str
    scrypt: Scrypt = Scrypt()
    sessions: dict[str, float] = {}
    """From the hash of each session's token to the time at which it ends."""


class Accounts(BaseModel):
    format: Literal[2] = 2
    users: dict[str, Account] = {}
    removed: dict[str, str] = {}
    """From a name to the id of the last account that was removed under it."""
    removed_at: dict[str, float] = {}
    """From the id of each removed account that is not yet erased to the time of its removal."""

    @field_validator("format", mode="before")
    @classmethod
    def _reads_format_1(cls, number: object) -> object:
        return 2 if number == 1 else number

    @model_validator(mode="after")
    def _old_accounts_go_by_their_names(self) -> "Accounts":
        """Format 1 had no ids, and kept chats under the name."""
        for name, account in self.users.items():
            account.id = account.id or name
        return self


_FILE = JsonFile("users.json", Accounts, "nobody can sign in")
read_accounts = _FILE.read


def set_password(name: str, password: str, *, restore: bool = False) -> bool:
    """Returns whether the user is new. With `restore`, they get the chats of the last removed user of that name."""
    if not re.fullmatch(r"[\w.@+-]{1,64}", name := folded(name)):
        raise RequestError("A name has up to 64 letters, digits and . @ + - _, and no spaces: choose another.")
    if len(password) < MIN_PASSWORD:
        raise RequestError(f"A password has at least {MIN_PASSWORD} characters: choose a longer one.")
    with _FILE.changing() as accounts:
        existing = accounts.users.get(name)
        if existing and restore:
            raise RequestError(f"{name} is a user now, so there is nothing to restore: leave --restore out.")
        if existing:
            account_id = existing.id
        elif restore:
            account_id = accounts.removed.pop(name, name)  # format 1 kept no record of whom it removed
            accounts.removed_at.pop(account_id, None)
        else:
            account_id = f"{name}#{secrets.token_hex(8)}"  # a name has no "#", so this is no old account's id
        salt = secrets.token_hex(16)
        accounts.users[name] = Account(id=account_id, salt=salt, hashed=_hashed(password, salt, COST), scrypt=COST)
    return existing is None


def remove_user(name: str) -> None:
    with _FILE.changing() as accounts:
        if not (account := accounts.users.pop(folded(name), None)):
            raise RequestError(f"There is no user {name}: `mull users` lists them.")
        accounts.removed[folded(name)] = account.id
        accounts.removed_at[account.id] = time.time()


def removed_before(moment: float) -> list[str]:
    """Returns the ids of the accounts. The time of one that was removed without a date begins now."""
    accounts = read_accounts()
    if set(accounts.removed.values()) - set(accounts.removed_at):
        with _FILE.changing() as accounts:
            accounts.removed_at = dict.fromkeys(accounts.removed.values(), time.time()) | accounts.removed_at
    return [account_id for account_id, removed in accounts.removed_at.items() if removed < moment]


def forget_removed(account_id: str) -> None:
    with _FILE.changing() as accounts:
        accounts.removed = {name: other for name, other in accounts.removed.items() if other != account_id}
        accounts.removed_at.pop(account_id, None)


def start_session(name: str, password: str) -> str | None:
    """Returns the new session's token, or None if the name or the password is wrong."""
    checked = read_accounts().users.get(folded(name))
    if not verified(name, password) or not checked:
        return None
    token = secrets.token_hex()
    now = time.time()
    with _FILE.changing() as accounts:
        account = accounts.users.get(folded(name))
        if not account or account.salt != checked.salt:  # it was changed while the password was being checked
            return None
        account.sessions[_token_hash(token)] = now + SESSION_SECONDS
        running = [(key, end) for key, end in account.sessions.items() if end > now]
        account.sessions = dict(running[-MAX_SESSIONS:])
    return token


def signed_in(token: str) -> tuple[str, Account] | None:
    """Returns the name and the account that a running session belongs to."""
    key = _token_hash(token)
    now = time.time()
    for name, account in read_accounts().users.items():
        if account.sessions.get(key, 0) > now:
            return name, account
    return None


def end_session(token: str, *, everywhere: bool = False) -> None:
    """With `everywhere`, all other sessions of the same account end too."""
    key = _token_hash(token)
    with _FILE.changing() as accounts:
        for account in accounts.users.values():
            if account.sessions.pop(key, None) and everywhere:
                account.sessions.clear()


def _token_hash(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def verified(name: str, password: str) -> str | None:
    """The name as it is kept. An unknown one takes as long as a wrong password."""
    name = folded(name)
    account = read_accounts().users.get(name, Account(salt="", hashed="", scrypt=COST))
    hashed = _hashed(password, account.salt, account.scrypt)
    return name if secrets.compare_digest(hashed, account.hashed) else None


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name.strip()).casefold()


def _hashed(password: str, salt: str, cost: Scrypt) -> str:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")
    memory = 256 * cost.r * (cost.n + cost.p)  # twice what it needs
    return hashlib.scrypt(typed, salt=salt.encode(), n=cost.n, r=cost.r, p=cost.p, maxmem=memory).hex()
