"""Reads an HTTP request to `/predict`, within the limit on its size."""

import gzip
import io
import mimetypes
import zlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pydantic
from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

ATTACHMENT_FIELD = "attachment"
# Without a Content-Type option, curl and urllib send the last of these.
_JSON_MEDIA_TYPES = ("application/json", "", "application/x-www-form-urlencoded")


class QueryOptions(pydantic.BaseModel, extra="forbid", use_attribute_docstrings=True):
    """The query parameters, which are the options of `minidl predict`."""

    force: bool = False
    """Predict for input that is far outside the training data."""
    keep: list[str] = []
    """Copy this column of a table, as its id columns are."""
    threshold: float | None = None
    """The decision threshold, as a probability."""
    interval: float | None = None
    """Add lower and upper bounds with this coverage."""
    filename: str | None = None
    """The name of a file that is the whole body. Its suffix tells the format."""


class Upload(NamedTuple):
    name: str
    """The client's name for the file. It is never used as a path."""
    content: bytes


@dataclass
class PredictionRequest:
    options: QueryOptions
    json_texts: list[bytes] = field(default_factory=list)
    files: list[Upload] = field(default_factory=list)
    attachments: list[Upload] = field(default_factory=list)
    """The files that a table's cells name."""


async def read_request(request: Request, max_bytes: int) -> PredictionRequest:
    """Return the options and the content of `request`, or raise an HTTPException that gives the cause."""
    options = _parse_options(request.query_params)
    body = _decompress_body(await _read_body(request, max_bytes), request.headers, max_bytes)
    if not body:
        raise HTTPException(400, "the body is empty; expected a JSON list, or a file")
    content = PredictionRequest(options)
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == "multipart/form-data":
        await _parse_form(body, request.headers, content)
    elif options.filename:
        _add_file(Upload(options.filename, body), content)
    elif media_type in _JSON_MEDIA_TYPES:
        content.json_texts.append(body)
    else:
        content.files.append(Upload("upload" + (mimetypes.guess_extension(media_type, False) or ""), body))
    if len(content.json_texts) + bool(content.files) != 1:
        raise HTTPException(400, "expected either one JSON list or input files, besides any attachments")
    return content


def _parse_options(query: QueryParams) -> QueryOptions:
    """Return the validated `query` parameters, or raise a 400."""
    values: dict[str, Any] = {**query, "keep": query.getlist("keep")}
    try:
        return QueryOptions.model_validate(values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        raise HTTPException(
            400, f"the query parameter {details['loc'][0]!r} is {details['input']!r}: {details['msg']}"
        ) from None


def _check_body_size(byte_count: int, max_bytes: int, subject: str) -> None:
    """Raise a 413 that names `subject` if `byte_count` exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise HTTPException(413, f"{subject} is larger than the server's limit of {max_bytes:,} bytes")


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """Return the body. A chunked one declares no length, so the bytes are also counted as they arrive."""
    _check_body_size(int(request.headers.get("content-length", 0)), max_bytes, "the body")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_body_size(len(body), max_bytes, "the body")
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the end of the body") from None
    return bytes(body)


def _decompress_body(body: bytes, headers: Headers, max_bytes: int) -> bytes:
    """Return `body` without its Content-Encoding, or raise a 4xx if it is invalid or over `max_bytes`."""
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding != "gzip":
        raise HTTPException(415, f"Content-Encoding is {encoding!r}; expected gzip, or none")
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"the body is not valid gzip: {error}") from None
    _check_body_size(len(content), max_bytes, "the decompressed body")
    return content


async def _parse_form(body: bytes, headers: Headers, content: PredictionRequest) -> None:
    """Add the parts of the multipart `body` to `content`. A part that is not a file holds JSON."""

    async def stream_body() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(headers, stream_body(), max_part_size=len(body))
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"cannot parse the form: {error.message}") from None
    for field_name, part in form.multi_items():
        if isinstance(part, str):
            content.json_texts.append(part.encode())
            continue
        upload = Upload(part.filename or "upload", await part.read())
        if field_name == ATTACHMENT_FIELD:
            content.attachments.append(upload)
        else:
            _add_file(upload, content)
    await form.close()


def _add_file(upload: Upload, content: PredictionRequest) -> None:
    """Add `upload` to `content`: as JSON if its name ends in .json, and otherwise as an input file."""
    if upload.name.lower().endswith(".json"):
        content.json_texts.append(upload.content)
    else:
        content.files.append(upload)
