"""Attachments that a request gives as text: a data URL, bare base64, a web address or a `file://` path."""

import asyncio
import base64
import ipaddress
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import httpx2

from core.media.timeline import FPS
from core.media.video import FrameList
from core.request.errors import MediaError
from core.request.request import Attachment

MAX_DOWNLOAD_BYTES = 512_000_000
MAX_DOWNLOAD_SECONDS = 60
MAX_REDIRECTS = 5
MAX_LISTED_FRAMES = 10_000
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


@dataclass
class UrlReader:
    """A caller of the API may be a stranger, so this machine's files and networks are closed unless opened here.

    One serves one request, whose downloads share the limits.
    """

    folder: Path | None = None
    allow_private: bool = False
    only_data: bool = False
    _bytes: int = 0
    _seconds: float = 0

    def read(self, url: str, name: str, rate: float = FPS) -> Attachment:
        """`rate` is the frames a second, if the URL holds a video as its frames."""
        url = url.strip()
        scheme = url[:6].lower()
        if self.only_data and scheme.startswith(("http:", "https:", "file:")):
            raise MediaError(f"{name} is an address, which a public server does not follow: send its bytes.")
        if scheme.startswith(("http:", "https:")):
            return Attachment(asyncio.run(self._fetch(url, name)), name)
        if scheme.startswith("file:"):
            return Attachment(self._local(url, name), name)
        if not scheme.startswith("data:"):
            return Attachment(_from_base64(url, name), name)
        kind, _, data = url[len("data:") :].partition(",")
        header = Message()
        header["Content-Type"] = kind
        if header.get_content_maintype() == "video" and "," in data:
            return self.read_frames(data.split(",", MAX_LISTED_FRAMES), name, rate)
        is_plain = kind.lower().startswith("text/") and not kind.lower().endswith("base64")
        source = unquote_to_bytes(data.encode(errors="replace")) if is_plain else _from_base64(data, name)
        return Attachment(source, name, encoding=header.get_content_charset())

    def read_frames(self, urls: Sequence[str], name: str, rate: float = FPS) -> Attachment:
        """A video that is given as its frames, in order."""
        if not 1 <= len(urls) <= MAX_LISTED_FRAMES:
            raise MediaError(f"{name} must list from 1 to {MAX_LISTED_FRAMES:,} frames: send those, or a video file.")
        pictures = tuple(self.read(url, f"frame {number} of {name}") for number, url in enumerate(urls, 1))
        return FrameList(b"", name, pictures=pictures, rate=rate)

    def _local(self, url: str, name: str) -> Path:
        if self.folder is None:
            raise MediaError(f"{name} is a file:// path: send its bytes, or start Mull with --media-folder.")
        parts = urlsplit(url)
        folder = self.folder.resolve()
        path = folder / url2pathname(parts.netloc + parts.path)
        if "\0" in str(path) or not path.resolve().is_relative_to(folder):
            raise MediaError(f"{name} lies outside the folder given as --media-folder: move it there.")
        if path.is_fifo():
            raise MediaError(f"{name} is a pipe: name an ordinary file.")
        return path

    async def _fetch(self, url: str, name: str) -> bytes:
        start = time.monotonic()
        try:
            async with asyncio.timeout(MAX_DOWNLOAD_SECONDS - self._seconds):
                return await self._followed(httpx2.URL(url), name)
        except TimeoutError as error:
            raise MediaError(
                f"{name} was not fetched within the {MAX_DOWNLOAD_SECONDS} seconds that a request has: send its bytes."
            ) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            reason = str(error) or type(error).__name__
            raise MediaError(
                f"{name} could not be fetched ({reason}): check the address, or send its bytes."
            ) from error
        finally:
            self._seconds += time.monotonic() - start

    async def _followed(self, target: httpx2.URL, name: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            # The request goes to the very address that was checked, so a second look-up cannot change it.
            pinned = target.copy_with(host=self._address(target.host, name))
            headers = {"Host": target.netloc.decode(), "User-Agent": "Mull", "Accept-Encoding": "identity"}
            async with (
                httpx2.AsyncClient(timeout=15, trust_env=False) as client,
                client.stream("GET", pinned, headers=headers, extensions={"sni_hostname": target.host}) as response,
            ):
                if not response.has_redirect_location:
                    return await self._body(response, name)
                target = target.join(response.headers["location"])
        raise MediaError(f"{name} redirects more than {MAX_REDIRECTS} times: give its final address.")

    def _address(self, host: str, name: str) -> str:
        found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
        address = str(found[0][4][0])
        if not self.allow_private and not is_public(address):
            raise MediaError(
                f"{name} is on a private network: send its bytes, or start Mull with --allow-private-urls."
            )
        return address

    async def _body(self, response: httpx2.Response, name: str) -> bytes:
        if not response.is_success:
            raise MediaError(f"{name} could not be fetched (HTTP {response.status_code}): check the address.")
        body = bytearray()
        self._check_size(int(response.headers.get("content-length", 0)), name)
        async for piece in response.aiter_raw():
            body += piece
            self._check_size(len(body), name)
        self._bytes += len(body)
        return bytes(body)

    def _check_size(self, size: int, name: str) -> None:
        if self._bytes + size > MAX_DOWNLOAD_BYTES:
            raise MediaError(f"{name} takes a request past {MAX_DOWNLOAD_BYTES // 10**6} MB of downloads: send less.")


def _from_base64(text: str, name: str) -> bytes:
    text = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError as error:
        raise MediaError(f"{name} is not valid base64: send a data:, https: or file: URL.") from error


def is_public(text: str) -> bool:
    """An IPv6 address may carry an IPv4 one, which is then where it leads."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (
        address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    )
