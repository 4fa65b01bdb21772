"""The Starlette application, and the uvicorn server that runs it."""

import asyncio
import contextlib
import ipaddress
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from minidl.diagnostics import Diagnostic, Severity, collect_diagnostics, report_warning
from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.serving.inputs import UploadDirectory, parse_json_inputs
from minidl.serving.openapi import WARNINGS_HEADER, build_description
from minidl.serving.requests import PredictionRequest, read_request
from minidl.serving.results import collect_records
from minidl.utils.sandbox import Sandbox

MAX_CONNECTION_COUNT = 128  # each may hold a body in memory; further requests get a 503
MAX_ERROR_LENGTH = 4000  # a message may quote the request
MAX_HEADER_LENGTH = 3000  # proxies commonly accept 4 KB of response headers
MAX_WARNING_LENGTH = 200  # so that one warning fits the header, with 12 bytes for an escaped character


def create_app(model: Predictor, max_request_bytes: int) -> Starlette:
    """Return the ASGI application that serves `model`."""
    description = build_description(model.pipeline, max_request_bytes)
    # The kernels use every core for one request. The event loop stays free for the health check.
    executor = ThreadPoolExecutor(1)

    async def handle_predict(request: Request) -> Response:
        content = await read_request(request, max_request_bytes)
        return await asyncio.wrap_future(executor.submit(_process_request, model, content, max_request_bytes))

    async def handle_health(request: Request) -> Response:
        return _create_response({"status": "ok"})

    async def handle_description(request: Request) -> Response:
        return _create_response(description)

    async def handle_error(request: Request, error: Any) -> Response:
        return _create_error_response(error.status_code, error.detail, error.headers)

    routes = [
        Route("/predict", handle_predict, methods=["POST"]),
        Route("/health", handle_health),
        Route("/openapi.json", handle_description),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: handle_error})


def _process_request(model: Predictor, request: PredictionRequest, max_bytes: int) -> Response:
    """Return the predictions, or a 4xx. A raised error would keep the request in a reference cycle."""
    options = request.options
    sandbox = Sandbox(max_bytes)
    with (
        contextlib.closing(UploadDirectory()) as directory,
        sandbox.activate(),
        collect_diagnostics() as diagnostics,
    ):
        try:
            sandbox.input_paths = directory.save_uploads(request.files)
            sandbox.attachment_paths = directory.save_attachments(request.attachments)
            paths = list(map(Path, sandbox.input_paths))  # a text model would take a string for a text
            inputs = paths or parse_json_inputs(request.json_texts[0], model.pipeline)
            stream = model.stream_predictions(
                inputs,
                force=options.force,
                keep=options.keep,
                threshold=options.threshold,
                interval=options.interval,
            )
            sandbox.check_size("", len(stream.manifest.names), "inputs")
            records = collect_records(stream)
        except HTTPException as error:
            return _create_error_response(error.status_code, error.detail)
        except UserError as error:
            status = 413 if sandbox.is_exceeded else 422
            return _create_error_response(status, directory.restore_names(str(error)))
    for record in records:
        record["input"] = directory.restore_names(record["input"])
    return _create_response(records, headers=_format_warnings(diagnostics, directory))


def _format_warnings(diagnostics: list[Diagnostic], directory: UploadDirectory) -> dict[str, str]:
    """Return the header that lists as many of the warnings as fit, or no header if there are none."""
    headers = {}
    warnings = []
    for diagnostic in diagnostics:
        if diagnostic.severity is Severity.INFO:
            continue
        message = directory.restore_names(str(diagnostic))[:MAX_WARNING_LENGTH]
        warnings.append({"code": diagnostic.code, "message": message})
        text = json.dumps(warnings)  # escapes line breaks and all that is not ASCII
        if len(text) > MAX_HEADER_LENGTH:
            break
        headers[WARNINGS_HEADER] = text
    return headers


def _create_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def _create_error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return _create_response({"error": message[:MAX_ERROR_LENGTH]}, status, headers)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`, and warn if other machines can reach it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for its headers' acknowledgment.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        report_warning(
            "server-exposed", f"{host} is not loopback, and the server has no authentication or TLS"
        )
    return listener


def run_server(app: Starlette, listener: socket.socket) -> None:
    """Serve `app` until SIGINT or SIGTERM, and then finish the requests in progress."""
    config = uvicorn.Config(app, log_level="warning", limit_concurrency=MAX_CONNECTION_COUNT, ws="none")
    uvicorn.Server(config).run([listener])
