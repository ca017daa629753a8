"""How errors look over HTTP: a status, and a body in the OpenAI API's form, or in TGI's on its routes."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tokenbus_common.errors import ErrorCode, RequestError, describe_problem, explain

STATUS: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "unauthorized": 401,
    "unknown_model": 404,
    "deadline": 408,
    "too_large": 413,
    "overloaded": 429,
    "internal": 500,
    "draining": 503,
    "unavailable": 503,
}


HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
TGI_PATHS = {"/", "/generate", "/generate_stream"}


def error_body(message: str, code: ErrorCode) -> dict[str, Any]:
    kind = "invalid_request_error" if STATUS[code] < 429 else "server_error"
    return {"error": {"message": _printable(message), "type": kind, "param": None, "code": code}}


def tgi_error_body(error: RequestError) -> dict[str, Any]:
    kind = {400: "validation", 429: "overloaded"}.get(STATUS[error.code], "generation")
    return {"error": _printable(str(error)), "error_type": kind}


def _printable(message: str) -> str:
    return message.encode(errors="backslashreplace").decode()  # it may name a field with a lone surrogate


def error_response(error: RequestError, path: str = "") -> JSONResponse:
    status = STATUS[error.code]
    if path in TGI_PATHS:
        return JSONResponse(tgi_error_body(error), 422 if status == 400 else status, HEADERS.get(status))
    return JSONResponse(error_body(str(error), error.code), status, HEADERS.get(status))


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> JSONResponse:
        return error_response(error, request.scope["path"])

    @app.exception_handler(ValidationError)
    async def invalid_ask(request: Request, error: ValidationError) -> JSONResponse:
        """From a route that words its body as an Ask."""
        return error_response(RequestError(explain(error)), request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            cause = f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}"
        elif not isinstance(error.body, dict):
            cause = "the body must be a JSON object, sent with Content-Type: application/json"
        else:
            cause = "; ".join(
                describe_problem(each["loc"][1:], each["type"], each["msg"]) for each in error.errors()[:3]
            )
        return error_response(RequestError(cause), request.scope["path"])

    @app.exception_handler(HTTPException)
    async def other(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse(error_body(error.detail, "invalid_request"), error.status_code, error.headers)
