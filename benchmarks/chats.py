"""Time the list of chats and its search, over made-up chats: python -m benchmarks.chats"""

import argparse
import random
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

from core.chats.records import SavedReply, StoredChat, Text, Turn
from core.chats.store import ChatStore

WORDS = [f"{number:x}word" for number in range(20000)]
TURNS = 5


def text(count: int) -> str:
    """A few words are in every turn, and most in very few."""
    return " ".join(WORDS[int(len(WORDS) ** random.random())] for _ in range(count)) + " 你好世界"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=10000)
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        store = ChatStore(Path(folder))
        for _ in range(parser.parse_args().chats):
            turns = tuple(
                Turn(id=n, parent=n - 1 or None, question=text(15), reply=SavedReply(parts=(Text(text=text(150)),)))
                for n in range(1, TURNS + 1)
            )
            store.add_whole("", StoredChat(id="", title="A chat", updated=0, turns=turns, leaf=TURNS))
        searches = {
            "The list": "",
            "A rare word": WORDS[-1],
            "A word in every chat": WORDS[1],
            "One letter": "1",
            "Chinese in every chat": "世界",
        }
        for label, typed in searches.items():
            seconds = timeit.repeat(partial(store.listed, "", typed), number=1)
            print(f"{label:24} {1000 * statistics.median(seconds):6.1f} ms")
        store.close()


if __name__ == "__main__":
    main()
