"""How well and how fast a project is searched: python -m benchmarks.projects FOLDER

The folder is made by `benchmarks.folder`. `--speed` times indexing and search, in a MULL_HOME of its own.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from core.engine.manager import ModelManager
from core.projects.following import Entry, follow
from core.projects.index import Found, Passage, opened
from core.projects.search import Search, distinct, fused
from core.projects.service import Projects
from core.request.events import Progress, silent
from core.request.request import LOCAL
from core.system.settings import ModelSettings

NAME = "benchmark"
FIRST = 5
PASSAGES = 100_000
EARLY_SECONDS = 3  # by which a hit may come before its topic


def is_right(question: dict[str, Any], found: Found, seconds: float | None) -> bool:
    if found.file.path.name != question["file"]:
        return False
    if "seconds" in question:
        return seconds is not None and question["seconds"][0] - EARLY_SECONDS <= seconds < question["seconds"][1] - 1
    return bool(question.get("page") == found.source.page)


def quality(search: Search, questions: Sequence[dict[str, Any]], wording: str) -> None:
    right, seconds = Counter[str](), []
    for question in questions:
        words, meaning = search.by_words(question[wording]), search.by_meaning(question[wording])
        ways = {
            name: [(own, own.source.seconds) for own in distinct([*search.index.passages(scores).values()])]
            for name, scores in (("words", words), ("meaning", meaning), ("both", fused(words, meaning)))
        }
        began = time.perf_counter()
        hits = search.hits(question[wording], FIRST, each_page_once=True)
        seconds.append(time.perf_counter() - began)
        ways["ranked"] = [(Found(hit.source, hit.file), hit.seconds) for hit in hits]
        found = [name for name, own in ways.items() if any(is_right(question, *hit) for hit in own[:FIRST])]
        right.update(found)
        if "ranked" not in found:
            print("  missed:", question["file"], question[wording])
    print(f"{wording}, of {len(questions)}: {dict(right)}; a search takes {statistics.median(seconds):.2f} s")


def note_stage(began: dict[str, float], progress: Progress) -> None:
    began.setdefault(progress.stage.split()[0], time.perf_counter())


def indexing(manager: ModelManager, folder: Path, scratch: Path) -> list[str]:
    """The manuals, and then more copies of them. Returns their passages."""
    projects = Projects(manager)
    (growing := scratch / "growing").mkdir()
    project = projects.create(LOCAL, NAME, [str(growing)])
    next(manager.encoders.embedder().embed([["So that it is loaded."]], None))
    for copy in range(1, 4):
        shutil.copytree(folder / "manuals", growing / str(copy))
        for path in (growing / str(copy)).iterdir():
            path.write_bytes(path.read_bytes() + b"\n" * copy)
        began = time.perf_counter()
        stages = dict[str, float]()
        projects.indexer.catch_up(project, partial(note_stage, stages))
        reading = stages["Working"] - began
        seconds, memory = time.perf_counter() - began, psutil.Process().memory_info().rss
        with opened(project) as index:
            sources = [own.source for own in index.passages(range(index.passage_count + 1)).values()]
        pages = len({(source.name, source.page) for source in sources}) // copy
        words = sum(len(source.text.split()) for source in sources) / copy / pages
        speeds = f"{pages / reading:.1f} a second by words, and {pages / seconds:.1f} with meaning"
        print(f"{copy * pages:,} pages of {words:.0f} words: {speeds}; {memory / 1e6:,.0f} MB", flush=True)
    return [source.text for source in sources]


def searching(manager: ModelManager, texts: Sequence[str], questions: Sequence[str], scratch: Path) -> None:
    """The passages are the manuals' own, many times over. Their vectors are random, which takes as long."""
    project = Projects(manager).create(LOCAL, "large")
    (file := scratch / "file").touch()
    chance = np.random.default_rng(0)
    with opened(project) as index:
        follow(index, [Entry(os.fsencode(file), b"", "file", 0, file.stat().st_mtime_ns)], [])
        if reading := index.next_task("read"):
            index.finish(reading[0], [Passage(text) for text in random.choices(texts, k=PASSAGES)])
        width = next(manager.encoders.embedder().embed([["a"]], None))[0].shape[1]
        for first in range(1, PASSAGES, 1000):
            vectors = chance.normal(size=(1000, width))
            index.add_vectors(manager.encoders.embedder_name, range(first, first + 1000), vectors)
    seconds = []
    for question in questions:
        began = time.perf_counter()
        with opened(project) as index:
            search = Search(index, manager.encoders, LOCAL, silent, print)
            assert index.passages(fused(search.by_words(question), search.by_meaning(question)))
        seconds.append(time.perf_counter() - began)
    print(f"{PASSAGES:,} passages: {1000 * statistics.median(seconds):.0f} ms, and at most {1000 * max(seconds):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    folder = options.folder.resolve()
    questions = json.loads(folder.with_suffix(".json").read_bytes())
    settings = ModelSettings(vision_model="none") if options.speed else ModelSettings()
    with closing(ModelManager(settings)) as manager, TemporaryDirectory() as name:
        if not options.speed:
            projects = Projects(manager)
            project = projects.find(LOCAL, NAME) or projects.create(LOCAL, NAME, [str(folder)])
            print(projects.indexer.catch_up(project, silent))
            with opened(project) as index:
                for wording in ("text", "plain"):
                    quality(Search(index, manager.encoders, LOCAL, silent, print), questions, wording)
            return
        os.environ["MULL_HOME"] = f"{name}/home"
        texts = indexing(manager, folder, Path(name))
        searching(manager, texts, [own[key] for own in questions for key in ("text", "plain")], Path(name))


if __name__ == "__main__":
    main()
