"""A small folder for a project, and ways to wait for its index."""

from core.projects.index import opened
from core.request.events import silent
from tests.support.pdfs import write_pdf

RENT = "The rent is 1,150 euros a month.\nIt is due on the third working day."
PETS = "The tenant shall not keep animals on the premises."
FILLER = "\n\n".join(f"Paragraph {number} says nothing much about anything at all." for number in range(1500))


def write_folder(folder, *, large=False):
    """A `large` one does not fit in the toy's prompt."""
    (folder / "papers").mkdir(parents=True)
    write_pdf(folder / "papers" / "lease.pdf", PETS, f"Payment\n\n{RENT}")
    (folder / "notes.txt").write_text("The ferry leaves at noon.")
    if large:
        (folder / "filler.txt").write_text(FILLER)
    return folder


def indexed(projects, folder, name="Home"):
    project = projects.find("", name) or projects.create("", name, [str(folder)])
    projects.indexer.catch_up(project, silent)
    return project


def passages_of(project):
    """Each one's file, place and text."""
    with opened(project) as index:
        found = index._found("true")
    return sorted((own.source.name, own.source.page or 0, own.source.seconds or 0, own.source.text) for own in found)


def with_word(project, word):
    with opened(project) as index:
        return [found.source.name for found in index.passages(index.by_words([word], 100)).values()]


def is_on_disk(home, words):
    return any(words.encode() in path.read_bytes() for path in (home / "projects").rglob("*") if path.is_file())
