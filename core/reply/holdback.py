"""What a stream must keep to itself until more text shows what it is."""


def partial_match(text: str, marker: str) -> int:
    """Where the end of `text` begins to spell `marker`; `len(text)` if it does not."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
