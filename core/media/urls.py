"""Attachments that a request gives as text: a data URL, bare base64, a web address or a `file://` path."""

import base64
import ipaddress
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import httpx2

from core.attachment import Attachment
from core.errors import MediaError

MAX_DOWNLOAD_BYTES = 512_000_000
MAX_DOWNLOAD_SECONDS = 60
MAX_REDIRECTS = 5


@dataclass(frozen=True)
class UrlReader:
    """A caller of the API may be a stranger, so this machine's files and networks are closed unless opened here."""

    folder: Path | None = None
    allow_private: bool = False

    def read(self, url: str, name: str) -> Attachment:
        url = url.strip()
        scheme = url[:6].lower()
        if scheme.startswith(("http:", "https:")):
            return Attachment(self._fetch(url, name), name)
        if scheme.startswith("file:"):
            return Attachment(self._local(url, name), name)
        text = "".join(unquote(url.partition(",")[2] if scheme.startswith("data:") else url).split()).rstrip("=")
        try:
            return Attachment(base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True), name)
        except ValueError as error:
            raise MediaError(f"{name} is not valid base64: send a data:, https: or file: URL.") from error

    def _local(self, url: str, name: str) -> Path:
        if self.folder is None:
            raise MediaError(f"{name} is a file:// path: send its bytes, or start Mull with --media-folder.")
        parts = urlsplit(url)
        folder = self.folder.resolve()
        path = folder / url2pathname(parts.netloc + parts.path)
        if "\0" in str(path) or not path.resolve().is_relative_to(folder):
            raise MediaError(f"{name} lies outside the folder given as --media-folder: move it there.")
        return path

    def _fetch(self, url: str, name: str) -> bytes:
        deadline = time.monotonic() + MAX_DOWNLOAD_SECONDS
        try:
            target = httpx2.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                # The request goes to the very address that was checked, so a second look-up cannot change it.
                pinned = target.copy_with(host=self._address(target.host, name))
                headers = {"Host": target.netloc.decode(), "User-Agent": "Mull", "Accept-Encoding": "identity"}
                with (
                    httpx2.Client(timeout=15, trust_env=False) as client,
                    client.stream("GET", pinned, headers=headers, extensions={"sni_hostname": target.host}) as response,
                ):
                    if not response.has_redirect_location:
                        return _body(response, name, deadline)
                    target = target.join(response.headers["location"])
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            raise MediaError(f"{name} could not be fetched ({error}): check the address, or send its bytes.") from error
        raise MediaError(f"{name} redirects more than {MAX_REDIRECTS} times: give its final address.")

    def _address(self, host: str, name: str) -> str:
        found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
        address = str(found[0][4][0])
        if not self.allow_private and not ipaddress.ip_address(address).is_global:
            raise MediaError(
                f"{name} is on a private network: send its bytes, or start Mull with --allow-private-urls."
            )
        return address


def _body(response: httpx2.Response, name: str, deadline: float) -> bytes:
    if not response.is_success:
        raise MediaError(f"{name} could not be fetched (HTTP {response.status_code}): check the address.")
    body, declared = bytearray(), int(response.headers.get("content-length", 0))
    for piece in response.iter_raw():
        body += piece
        if max(len(body), declared) > MAX_DOWNLOAD_BYTES:
            raise MediaError(f"{name} is larger than {MAX_DOWNLOAD_BYTES // 10**6} MB: send a smaller file.")
        if time.monotonic() > deadline:
            raise MediaError(f"{name} took over {MAX_DOWNLOAD_SECONDS} seconds to fetch: send its bytes instead.")
    return bytes(body)
