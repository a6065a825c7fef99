"""Make a folder of 300 mixed files: python -m benchmarks.folder FOLDER

The public ones are manuals, licences and photographs from Debian 12's packages. It needs `apt-get`, `dpkg` and
`espeak-ng`. Beside the folder it writes the questions, each with the page or the seconds that answer it.
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import textwrap
import tomllib
import wave
from email.message import EmailMessage
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xlsxwriter
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks.receipts import draw_receipt
from tests.support.clips import write_show, write_sound
from tests.support.pdfs import write_pdf

TEXTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
MANUALS = {
    "r-doc-pdf": ["R-FAQ.pdf", "R-intro.pdf", "R-data.pdf", "R-admin.pdf", "R-lang.pdf"],
    "developers-reference": ["developers-reference.pdf"],
    "debian-policy": ["policy.pdf.gz", "fhs-3.0.pdf.gz"],
    "debian-faq": ["debian-faq.en.pdf.gz"],
    "maint-guide": ["maint-guide.en.pdf"],
    "debian-history": ["project-history.de.pdf"],
}
PACKAGES = [*MANUALS, "git-doc", "mate-backgrounds", "python3-skimage", "base-files"]
SAMPLES = (
    "astronaut.png brick.png chelsea.png coffee.png coins.png hubble_deep_field.jpg motorcycle_left.png rocket.jpg"
)
SCENE_SECONDS = 20
RATE = 22050  # espeak-ng's
_SERVICES = ["Electricity", "Water", "Internet", "Mobile phone", "Gas", "Parking", "Newspaper", "Gym"]


def copy_public(folder: Path, unpacked: Path) -> None:
    def found(pattern: str) -> list[Path]:
        return sorted(path for path in unpacked.rglob(pattern) if not path.is_symlink())

    for name in (name for names in MANUALS.values() for name in names):
        data = found(name)[0].read_bytes()
        (folder / "manuals" / name.removesuffix(".gz")).write_bytes(gzip.decompress(data) if ".gz" in name else data)
    for kind, pattern in (("git", "git-doc/git-*.html"), ("licences", "common-licenses/*")):
        for path in found(pattern):
            shutil.copy(path, folder / kind)
    photos = [*found("mate/nature/*.jpg"), *(found(f"skimage/data/{name}")[0] for name in SAMPLES.split())]
    for number, path in enumerate(photos, 1):
        shutil.copy(path, folder / "photos" / f"photo-{number:02}{path.suffix}")


def wrapped(text: str, width: int) -> str:
    return "\n\n".join(textwrap.fill(paragraph, width) for paragraph in text.splitlines())


def lettered(text: str, size: tuple[int, int], letters: int) -> Image.Image:
    paper = Image.new("RGB", size, "#f6f4ee")
    lines = wrapped(text, round(1.6 * size[0] / letters))
    ImageDraw.Draw(paper).text((2 * letters, 2 * letters), lines, "#222", ImageFont.load_default(letters), spacing=12)
    return paper


def write_papers(folder: Path, scratch: Path) -> None:
    chance = random.Random(0)
    for number, pages in enumerate(TEXTS["agreements"], 1):
        write_pdf(folder / "papers" / f"agreement-{number}.pdf", *(wrapped(page, 85) for page in pages))
    for number, text in enumerate(TEXTS["messages"], 1):
        mail = EmailMessage()
        mail["Subject"], body = text.splitlines()
        mail.set_content(body)
        (folder / "papers" / f"message-{number}.eml").write_bytes(mail.as_bytes())
    for number, text in enumerate(TEXTS["scans"], 1):
        tilted = lettered(text, (1240, 1754), 34).rotate(
            chance.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor="gray"
        )
        tilted.filter(ImageFilter.GaussianBlur(0.8)).save(scratch / "scan.png")
        write_pdf(folder / "papers" / f"scan-{number}.pdf", scratch / "scan.png")
    for number in range(1, 5):
        draw_receipt(folder / "bills" / f"receipt-{number}.jpg", number)
    for month in range(1, 10):
        amounts = {service: chance.randrange(900, 14000) / 100 for service in _SERVICES}
        for service, amount in amounts.items():
            text = f"{service} bill\nFor month {month} of 2026, {amount:.2f} euros will be taken from your account."
            write_pdf(folder / "bills" / f"{service.lower()}-{month}.pdf", wrapped(text, 85))
        with xlsxwriter.Workbook(folder / "bills" / f"month-{month}.xlsx") as book:
            sheet = book.add_worksheet()
            for row, cells in enumerate([("Service", "Euros"), *amounts.items()]):
                sheet.write_row(row, 0, cells)


def write_media(folder: Path, scratch: Path) -> dict[str, list[float]]:
    """Returns the seconds at which each file's topics begin, and at which the last ends."""
    starts = {}
    for number, topics in enumerate(TEXTS["recordings"], 1):
        spoken = []
        for topic in topics:
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", scratch / "said.wav", topic], check=True)
            with wave.open(str(scratch / "said.wav")) as sound:
                spoken.append(np.pad(np.frombuffer(sound.readframes(10**8), np.int16) / 32768, (0, 2 * RATE)))
        path = write_sound(folder / "media" / f"recording-{number}.ogg", np.concatenate(spoken), "libopus", RATE)
        starts[path.name] = (np.cumsum([0, *map(len, spoken)]) / RATE).tolist()
    for number, scenes in enumerate(TEXTS["clips"], 1):
        size = (640, 360)
        stills = [
            lettered(scene, size, 30)
            if isinstance(scene, str)
            else ImageOps.fit(Image.open(next(folder.glob(f"photos/photo-{scene}.*"))).convert("RGB"), size)
            for scene in scenes
        ]
        path, seconds = folder / "media" / f"clip-{number}.mp4", SCENE_SECONDS * len(stills)
        write_show(path, lambda time, own=stills: np.asarray(own[int(time // SCENE_SECONDS)]), seconds, size=size)
        starts[path.name] = list(range(0, seconds + 1, SCENE_SECONDS))
    return starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for kind in ("manuals", "git", "licences", "photos", "papers", "bills", "media"):
        (folder / kind).mkdir(parents=True)
    with TemporaryDirectory() as name:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=(scratch := Path(name)), check=True)
        for package in scratch.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, scratch / "unpacked"], check=True)
        copy_public(folder, scratch / "unpacked")
        write_papers(folder, scratch)
        starts = write_media(folder, scratch)
    questions = [
        own | ({"seconds": starts[own["file"]][own["topic"] :][:2]} if "topic" in own else {})
        for own in TEXTS["questions"]
    ]
    folder.with_suffix(".json").write_text(json.dumps(questions, indent=1))


if __name__ == "__main__":
    main()
