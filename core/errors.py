"""The failures that people are told about. Each message names the cause and the cure."""


class MullError(Exception):
    """A failure with a message that is fit to show as it is."""


class RequestError(MullError):
    """The request is wrong, and sending it again unchanged will not help."""


class MediaError(RequestError):
    """An attachment cannot be used."""


class ContextError(RequestError):
    """The prompt does not fit the context."""


class LoadError(MullError):
    """A model cannot be loaded."""


class HubError(LoadError):
    """The hub cannot supply a model."""


class UnavailableError(MullError):
    """No model is ready to answer."""
