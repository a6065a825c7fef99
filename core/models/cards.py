"""Find the GPU, or say why one that is present cannot be used."""

import contextlib
import os
import subprocess
from functools import cache
from typing import NamedTuple

import torch

LEAST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA
_INSTALL = "as pytorch.org/get-started shows"


class Card(NamedTuple):
    name: str
    capability: str  # such as 8.9
    driver: str


@cache
def gpu() -> torch.device | None:
    """It is probed once, since PyTorch may crash if two threads use MPS at the same time."""
    for name, present in (("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available())):
        with contextlib.suppress(RuntimeError):  # a card may be too old for this build of PyTorch
            if present and (torch.ones(1, device=name) + 1).item():
                return torch.device(name)
    return None


def nvidia_cards() -> list[Card]:
    """As the driver lists them, whether or not PyTorch can use them."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rsplit(", ", 2) for line in listing.stdout.splitlines())
    return [Card(*row) for row in rows if len(row) == 3]


def why_no_gpu() -> str | None:
    """Names a card that is present and unusable, with the cure."""
    if gpu() or not (cards := nvidia_cards()):
        return None
    return f"The {cards[0].name} is not used, because {_cause_and_cure(cards[0])}."


def _cause_and_cure(card: Card) -> str:
    if torch.version.cuda is None:
        return f"this PyTorch was built without CUDA: install one with it, {_INSTALL}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it: unset that"
    cuda = torch.version.cuda.partition(".")[0]
    if cuda == "13" and card.capability[:3] in ("5.0", "5.2", "6.0", "6.1", "7.0"):
        return f"it is too old for CUDA 13: install PyTorch for CUDA 12.6, {_INSTALL}"
    driver = card.driver.partition(".")[0]
    if driver.isdecimal() and int(driver) < LEAST_DRIVERS.get(cuda, 0):
        return f"its driver, {card.driver}, is too old for CUDA {cuda}: update it to {LEAST_DRIVERS[cuda]} or later"
    return f"PyTorch for CUDA {cuda} cannot start it: restart the machine, or install another PyTorch, {_INSTALL}"
