"""What a server allows. It is worked out once from the flags, and nothing else asks whom the server is for."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from core.system.settings import ServerSettings


class Identity(Enum):
    """How the people who use the page are told apart."""

    NOBODY = auto()  # they all share the same chats
    ACCOUNT = auto()  # they sign in
    VISITOR = auto()  # each browser gets a cookie


@dataclass(frozen=True)
class Quota:
    """What each visitor of a public server gets."""

    reply_tokens: int
    replies_an_hour: int
    replies_in_a_run: int = 20


@dataclass(frozen=True)
class Policy:
    """The defaults are those for one person at their own machine."""

    identity: Identity = Identity.NOBODY
    own_machine: bool = True
    """Whether the caller is whoever started Mull. Only they may name folders, switch models, and see paths."""
    quota: Quota | None = None
    idle_seconds: float | None = None
    """Chats and files are erased when they have not been used for so long."""
    uses_home: bool = True
    """Without it, nothing of a user's goes into `MULL_HOME`, and settings are not remembered."""
    uploads_may_grow: bool = True
    """Whether an upload may be copied or unpacked, and so take more of the disk than was sent."""
    follows_urls: bool = True
    serves_other_models: bool = True
    """Whether the API embeds, ranks and transcribes. No quota counts those."""
    has_bench: bool = True
    has_mcp: bool = True
    has_projects: bool = True
    may_be_framed: bool = False
    upload_bytes: int = 8_000_000_000
    api_bytes: int = 200_000_000
    event_bytes: int = 200_000_000  # of what a page sends besides files; Gradio holds on to it
    open_pages: int = 10_000  # whose state is held; an older one rejoins its chat with its next event


def policy_for(settings: ServerSettings, *, zero_gpu: bool = False) -> Policy:
    # ZeroGPU takes a visitor's quota from a Gradio event, and the bench has none.
    policy = Policy(own_machine=settings.own_machine, has_bench=not zero_gpu)
    if settings.sign_in:
        return replace(policy, identity=Identity.ACCOUNT)
    if settings.public:
        return replace(
            policy,
            identity=Identity.VISITOR,
            quota=Quota(settings.public_tokens, settings.public_replies),
            idle_seconds=60 * settings.public_minutes,
            uses_home=False,
            uploads_may_grow=False,
            follows_urls=False,
            serves_other_models=False,
            has_mcp=False,
            has_projects=False,
            may_be_framed=True,
            upload_bytes=100_000_000,
            api_bytes=50_000_000,
            event_bytes=500_000,
            open_pages=1000,
        )
    return policy
