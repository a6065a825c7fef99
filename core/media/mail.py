"""A mail as its headers, its words and its attachments. A web page that is saved as one file has the same form."""

import email
import email.policy
import encodings.aliases
from collections.abc import Iterator
from email.message import EmailMessage
from typing import Any, NamedTuple, cast
from urllib.request import DataHandler, Request

import oxmsg

from core.media.office.marks import Inserts
from core.media.office.package import bytes_of, refusing_damage
from core.media.office.reading import web_page
from core.media.sections import Block, Document, in_parts
from core.media.text import decoded
from core.request.errors import MediaError
from core.request.request import Attachment

HEADERS = ("From", "To", "Cc", "Bcc", "Date", "Subject")
MAX_PARTS = 500
MAX_HEADER = 30_000  # Python's parser takes quadratic time
_RECIPIENTS = {2: "Cc", 3: "Bcc"}
_RECIPIENT_TYPE = 0x0C15
encodings.aliases.aliases |= {f"windows_{page}": f"cp{page}" for page in (874, 932, 936, 949, 950)}  # oxmsg's names


class _Mail(NamedTuple):
    headers: dict[str, str]
    body: str
    is_html: bool
    files: list[Attachment]
    pictures: dict[str, Attachment]  # by the address under which the body may show one


def read_mail(attachment: Attachment, kind: str, inserts: Inserts) -> Document:
    data = bytes_of(attachment)
    with refusing_damage(attachment.name):
        mail = _outlook(data) if kind == "msg" else _mime(data, attachment.name)
    shown = []

    def picture_at(address: str) -> bytes:
        if picture := mail.pictures.get(address):
            shown.append(picture)
            return cast(bytes, picture.source)
        return inline_picture(address)

    blocks = [
        Block(["".join(f"{key}: {' '.join(value.split())}\n" for key, value in mail.headers.items() if value), "\n"])
    ]
    blocks += web_page(mail.body, inserts, picture_at) if mail.is_html else [Block([f"{mail.body.strip()}\n\n"])]
    blocks += [] if mail.body.strip() else [Block(["(The mail has no text that can be read.)\n"])]
    for file in mail.files:
        if file not in shown:
            pieces = inserts.file(cast(bytes, file.source), file.name, "attachment")
            blocks += [Block([f"Attachment: {file.name} "]), *(Block([piece]) for piece in pieces), Block(["\n"])]
    return Document("prose", "part", in_parts(blocks), inserts.notes())


def inline_picture(address: str) -> bytes:
    """Returns the bytes of a data URL. Any other address has none."""
    try:
        return DataHandler().data_open(Request(address)).read() if address.startswith("data:") else b""
    except ValueError:
        return b""


def _mime(data: bytes, name: str) -> _Mail:
    if data.lower().count(b"\ncontent-type:") > MAX_PARTS:
        raise MediaError(f"{name} has over {MAX_PARTS} parts: save those that matter as files.")
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default)
    body = message.get_body(("html", "plain"))
    is_page = message.get_content_type() == "multipart/related" and "to" not in message
    files: list[Attachment] = []
    pictures: dict[Any, Attachment] = {}
    for part in _leaves(message):
        if part is not body:
            is_mail = part.get_content_type() == "message/rfc822"
            content = part.get_content().as_bytes() if is_mail else part.get_payload(decode=True) or b""
            file = Attachment(
                cast(bytes, content), " ".join((part.get_filename() or ("mail.eml" if is_mail else "unnamed")).split())
            )
            pictures |= {f"cid:{part.get('Content-ID', '').strip('<>')}": file, part.get("Content-Location"): file}
            files += [file] * (not is_page and "signature" not in part.get_content_subtype())
    if any(len(value) > MAX_HEADER for key, value in message.raw_items() if key.title() in HEADERS):
        raise MediaError(f"{name} has a header of over {MAX_HEADER:,} characters: save the message as text.")
    headers = {key: ", ".join(message.get_all(key, [])[:10]) for key in HEADERS}
    text = body is not None and decoded(cast(bytes, body.get_payload(decode=True)), body.get_content_charset())
    return _Mail(headers, text or "", body is not None and body.get_content_subtype() == "html", files, pictures)


def _leaves(part: EmailMessage) -> Iterator[EmailMessage]:
    """Of several forms of the same words, only the last counts, which is the richest."""
    if part.get_content_maintype() != "multipart":
        yield part
        return
    inner = cast(list[EmailMessage], list(part.iter_parts()))
    for each in inner[-1:] if part.get_content_subtype() == "alternative" else inner:
        yield from _leaves(each)


def _outlook(data: bytes) -> _Mail:
    message = oxmsg.Message.load(data)
    headers = dict.fromkeys(HEADERS, "") | {"From": message.sender or "", "Subject": message.subject}
    headers["Date"] = message.message_headers.get("Date") or str(message.sent_date or "")
    for recipient in message.recipients:
        key = _RECIPIENTS.get(recipient.properties.int_prop_value(_RECIPIENT_TYPE) or 0, "To")
        headers[key] = ", ".join(filter(None, [headers[key], f"{recipient.name} <{recipient.email_address}>"]))
    files = [Attachment(file.file_bytes or b"", file.file_name or "unnamed") for file in message.attachments]
    html = None if message.body else message.html_body
    headers = {key: value.replace("\0", "") for key, value in headers.items()}
    return _Mail(headers, html or (message.body or "").replace("\r\n", "\n").strip("\0"), bool(html), files, {})
