"""What the page shows of an attachment: something that every browser can display, the way up that the model sees it."""

import re
import textwrap
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import quote

import av
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from core.chats.archive import as_markdown, missing_files, write_archive
from core.chats.records import DIGEST
from core.conversation.service import ChatService
from core.media.documents import contents_of
from core.media.loader import Clip, open_media
from core.media.picture import Animation, Picture
from core.media.pixels import at_most
from core.media.video import Video
from core.request.request import Attachment
from core.system.paths import replacing
from ui.common.service import download

PICTURE_SIDE = 1280
VIDEO_SIDE = 480
VIDEO_FRAMES = 32
_PLAYABLE = {".mp4": ("h264", "av1", "vp9"), ".m4v": ("h264",), ".mov": ("h264",), ".webm": ("vp8", "vp9", "av1")}
_ANIMATIONS = (".gif", ".webp", ".png", ".avif")
_STILL, _MOVING = "preview-2.jpg", "preview-2.webm"  # raise the number when files come to be decoded differently
_ORIGINALS = "|".join(re.escape(suffix) for suffix in (*_PLAYABLE, *_ANIMATIONS, ".pdf"))
NAMES = re.compile(rf"{re.escape(_STILL)}|{re.escape(_MOVING)}|region(-\d+){{4}}\.jpg|original({_ORIGINALS})?")


def preview(attachment: Attachment) -> Path:
    """One of `NAMES`, beside a stored file; with `original`, the suffix only gives that file's type."""
    path = attachment.source
    assert isinstance(path, Path)
    if contents_of(attachment).kind == "sound":
        return path
    still = path.with_name("region-{}-{}-{}-{}.jpg".format(*attachment.region) if attachment.region else _STILL)
    for made in (still, path.with_name(_MOVING)):
        if made.exists():
            return made
    if _as_it_is(attachment):
        return path.with_suffix(Path(attachment.name).suffix.lower())
    media = open_media(replace(attachment, span=None))
    target = still if isinstance(media, Picture) else path.with_name(_MOVING)
    with replacing(target) as partial:
        if isinstance(media, Picture):
            Image.fromarray(media.pixels(at_most(media.size, PICTURE_SIDE))).save(partial, quality=88)
        else:
            _slideshow(media, partial)
    return target


def plays(shown: Path) -> bool:
    return shown.suffix in _PLAYABLE or not shown.suffix  # a recording has none


@lru_cache(256)
def _as_it_is(attachment: Attachment) -> bool:
    """Whether browsers play the file itself, and show what the model sees."""
    media = open_media(attachment)
    suffix = Path(attachment.name).suffix.lower()
    if isinstance(media, Video):
        return media.codec in _PLAYABLE.get(suffix, ()) and media.display.ordinary
    return isinstance(media, Animation) and suffix in _ANIMATIONS and media.ordinary


def _slideshow(clip: Clip, target: Path) -> None:
    """A few frames at their true times, for a file that browsers may show wrongly or not at all."""
    size = at_most(clip.size, VIDEO_SIDE, multiple=2)
    unit = Fraction(1, 1000)
    with av.open(target, "w") as container:
        stream = container.add_stream("libvpx", options={"deadline": "realtime", "crf": "12", "b": "2M"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.codec_context.time_base = *size, unit
        indices = clip.timeline.spread(min(VIDEO_FRAMES, len(clip.timeline.times)))
        for stamp, pixels in {round(time * 1000): pixels for time, pixels in clip.frames(indices, size)}.items():
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = stamp
            frame.time_base = unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def download_routes(service: ChatService) -> list[Route]:
    """What a page fetches by address: its attachments' previews, and exports."""

    def media(request: Request) -> Response:
        digest, name = request.path_params["digest"], request.path_params["name"]
        for store in service.stores if re.fullmatch(DIGEST, digest) and NAMES.fullmatch(name) else ():
            if not store.holds(request.state.owner, digest):
                continue
            original = store.files.path(digest)
            if (path := original if name.startswith(original.name) else original.with_name(name)).is_file():
                headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
                return FileResponse(path, headers=headers, filename=name, content_disposition_type="inline")
        raise HTTPException(404)

    def export(request: Request) -> Response:
        kind = request.path_params["kind"]
        if kind not in ("md", "zip") or not (
            chat := service.chat_with_live_reply(request.state.owner, request.path_params["chat"])
        ):
            raise HTTPException(404, "There is no such chat to export: it may have been deleted.")
        name = f"{chat.title.strip('. ') or 'chat'}.{kind}"
        if kind == "md":
            return download(name, lambda target: target.write_text(as_markdown(chat), "utf-8"))
        response = download(name, partial(write_archive, service.kept, chat))
        if missing := missing_files(service.kept, chat):
            response.headers["Mull-Missing"] = quote(textwrap.shorten(", ".join(missing.values()), 300))
        return response

    return [Route("/media/{digest}/{name}", media), Route("/export/{chat}.{kind}", export)]
