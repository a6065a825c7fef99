"""Mull's log. An exception's message may quote a prompt, so a failure is logged by its kind and its place alone."""

import logging
import traceback


def without_messages(record: logging.LogRecord) -> bool:
    """A filter."""
    if record.exc_info and (error := record.exc_info[1]):
        place = "".join(traceback.format_tb(error.__traceback__))
        record.exc_info = None
        record.exc_text = f"{place}{type(error).__name__}"
    return True


log = logging.getLogger("mull")
log.addFilter(without_messages)
