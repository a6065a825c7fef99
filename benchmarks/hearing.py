"""Listening and scanning: python -m benchmarks.hearing [--speech-model NAME] [--minutes 6] [--scan SECONDS]

It repeats the tests' spoken meeting, with noise if asked. `--scan` makes an hour of 720p with `ffmpeg`, once.
"""

import argparse
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

import core
from core.media.loader import open_media
from core.media.storyboard import scenes_of
from core.media.video import Video
from core.speech.listener import Listener, Transcripts
from core.system.settings import ModelSettings

MEETING = Path(__file__).parent.parent / "tests" / "data" / "media" / "meeting.ogg"
MEETING_SECONDS = 81
SLIDE = (2233, 2243)


def words_of(text: str) -> list[str]:
    spelt_alike = text.lower().replace("harbor", "harbour").replace("11", "eleven").replace("2nd", "second")
    return re.findall(r"\w+", spelt_alike.replace("'", ""))


def word_errors(heard: Sequence[str], said: Sequence[str]) -> int:
    """Returns the edit distance."""
    row = list(range(len(said) + 1))
    for word in heard:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(said):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def listen(speech_model: str, minutes: float, noise: float, beside: str | None) -> None:
    repeats = max(round(60 * minutes / MEETING_SECONDS), 1)
    transcripts = Transcripts(Listener(ModelSettings(speech_model=speech_model)))
    transcripts.listen(core.Attachment(MEETING, "warm-up", span=(0, 5)))
    with tempfile.TemporaryDirectory() as folder:
        mixed = f"anoisesrc=color=pink:amplitude={noise}:seed=1[noise];[0][noise]amix=duration=first"
        ffmpeg("-stream_loop", repeats - 1, "-i", MEETING, "-filter_complex", mixed, file := Path(folder) / "a.mp3")
        attachment = core.Attachment.from_path(file)
        if beside:
            return reply_beside(core.load(beside), threading.Thread(target=transcripts.listen, args=(attachment,)))
        memory = [0]
        start = time.perf_counter()
        speech = transcripts.listen(attachment, lambda _: memory.append(psutil.Process().memory_info().rss))
        seconds = time.perf_counter() - start
    said = words_of(MEETING.with_suffix(".txt").read_text()) * repeats
    wrong = word_errors(words_of(speech.text), said) / len(said)
    print(
        f"{repeats * MEETING_SECONDS / 60:.0f} minutes at {repeats * MEETING_SECONDS / seconds:.1f} times real time; "
        f"at most {max(memory) / 1e6:,.0f} MB; {wrong:.1%} of words wrong"
    )


def reply_beside(engine: core.Engine, listening: threading.Thread) -> None:
    request = core.Request([core.Message("user", "Hello")], stopping=core.Stopping(max_tokens=400, ignore_eos=True))
    alone = max(engine.stream(request).result().finished.tokens_per_second for _ in range(2))
    listening.start()
    time.sleep(2)
    shared = engine.stream(request).result().finished.tokens_per_second
    print(f"A reply gets {alone:.0f} tokens/s alone, and {shared:.0f} while Mull listens ({listening.is_alive()=})")
    listening.join()
    engine.close()


def scan(key_seconds: int) -> None:
    file = Path(tempfile.gettempdir()) / f"mull-hour-{key_seconds}.mp4"
    if not file.exists():
        with tempfile.TemporaryDirectory() as folder:
            _write_hour(file, Path(folder), key_seconds)
    start = time.perf_counter()
    video = open_media(core.Attachment.from_path(file))
    assert isinstance(video, Video)
    times = [video.timeline.time_of(index) for index in scenes_of(video).max_distinct(13)]
    found = any(SLIDE[0] <= seen < SLIDE[1] for seen in times)
    print(f"Scanned in {time.perf_counter() - start:.1f} s. The slide is among 13 frames: {found}")


def _write_hour(file: Path, folder: Path, key_seconds: int) -> None:
    """Two minutes of a moving picture in a slide's corner, repeated. In one of them, the slide changes for a while."""
    scene = "color=white:1280x720:30:120[slide];testsrc2=320x240:30:120[speaker];[slide][speaker]overlay=960:480"
    shown = f"between(t,{SLIDE[0] % 120},{SLIDE[1] % 120})"
    words = f",drawtext=text='The gate code is 4721':font=DejaVu Sans:fontsize=72:x=100:y=200:enable='{shown}'"
    for name, graph in (("plain", scene), ("slide", scene + words)):
        keys = ("-g", 30 * key_seconds, "-sc_threshold", 0)
        ffmpeg("-filter_complex", graph, "-preset", "veryfast", *keys, folder / f"{name}.mp4")
    names = ["slide" if number == SLIDE[0] // 120 else "plain" for number in range(30)]
    (folder / "list").write_text("".join(f"file {name}.mp4\n" for name in names))
    ffmpeg("-f", "concat", "-i", folder / "list", "-c", "copy", file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech-model", default=ModelSettings().speech_model)
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--noise", type=float, default=0, help="The amplitude of pink noise, from 0 to 1.")
    parser.add_argument("--beside", help="A model whose reply is timed while Mull listens.")
    parser.add_argument("--scan", type=int, metavar="SECONDS", help="Scan an hour with key frames so far apart.")
    given = parser.parse_args()
    if given.scan:
        scan(given.scan)
    else:
        listen(given.speech_model, given.minutes, given.noise, given.beside)


if __name__ == "__main__":
    main()
