"""The OpenAPI description of the server, with the columns of the model that it serves."""

from typing import Any

from minidl import __version__
from minidl.data import Pipeline
from minidl.serving.requests import ATTACHMENT_FIELD, QueryOptions

WARNINGS_HEADER = "Minidl-Warnings"
_ERROR_DESCRIPTIONS = {
    "400": "The request is malformed.",
    "413": "The body or its decoded content exceeds the limit.",
    "415": "The Content-Encoding is not gzip.",
    "422": "The model cannot use the input.",
}
_FILE_SCHEMA = {"type": "string", "contentMediaType": "application/octet-stream", "format": "binary"}


def build_description(pipeline: Pipeline, max_bytes: int) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document for a server of `pipeline` that accepts `max_bytes` in a request."""
    inputs = ", ".join(f"{name} ({encoder.describe()})" for name, encoder in pipeline.encoders.items())
    outputs = ", ".join(f"{name} ({task.type})" for name, task in pipeline.tasks.items())
    parameters = [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in QueryOptions.model_json_schema()["properties"].items()
    ]
    predict_operation = {
        "operationId": "predict",
        "summary": "Predict for a JSON list, or for uploaded files.",
        "parameters": parameters,
        "requestBody": _describe_request_body(pipeline, max_bytes),
        "responses": _describe_responses(),
    }
    health_operation = {
        "operationId": "health",
        "responses": {"200": _describe_json("The model is loaded.", _describe_text_field("status"))},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "minidl", "version": __version__, "description": f"{inputs} -> {outputs}"},
        "paths": {"/predict": {"post": predict_operation}, "/health": {"get": health_operation}},
    }


def _describe_request_body(pipeline: Pipeline, max_bytes: int) -> dict[str, Any]:
    """Return the OpenAPI request body of `/predict`, with the columns that `pipeline` reads."""
    columns: dict[str, Any] = {}
    for encoder in pipeline.encoders.values():
        if encoder.column:
            columns[encoder.column] = {"type": "string"}
        for column in getattr(encoder, "table", []):
            columns[column.name] = {"type": ["number", "string", "boolean", "null"], "title": column.kind}
    items = {"anyOf": [{"type": "object", "properties": columns}, {"type": ["string", "array"]}]}
    files = {"type": "array", "items": _FILE_SCHEMA}
    form = {"file": files, "records": {"type": "string"}, ATTACHMENT_FIELD: files}
    return {
        "required": True,
        "description": f"At most {max_bytes:,} bytes, before and after decompression.",
        "content": {
            "application/json": {"schema": {"type": "array", "minItems": 1, "items": items}},
            "multipart/form-data": {"schema": {"type": "object", "properties": form}},
            "application/octet-stream": {"schema": _FILE_SCHEMA},
        },
    }


def _describe_responses() -> dict[str, Any]:
    """Return the OpenAPI responses of `/predict`, by status code."""
    rows = _describe_json(
        "The rows of `minidl predict`.", {"type": "array", "items": _describe_text_field("input")}
    )
    rows["headers"] = {
        WARNINGS_HEADER: {
            "description": "A JSON list of warnings about the input.",
            "schema": {"type": "string"},
        }
    }
    errors = {
        status: _describe_json(description, _describe_text_field("error"))
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    return {"200": rows, **errors}


def _describe_json(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _describe_text_field(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
