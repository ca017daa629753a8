"""How errors look over HTTP: a status, and a body in the OpenAI API's form."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenbus_common.errors import ErrorCode, RequestError, describe_problem

STATUS: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "unknown_model": 404,
    "too_large": 413,
    "overloaded": 429,
    "internal": 500,
    "draining": 503,
    "unavailable": 503,
}


def error_body(message: str, code: ErrorCode) -> dict[str, Any]:
    kind = "invalid_request_error" if STATUS[code] < 429 else "server_error"
    printable = message.encode(errors="backslashreplace").decode()  # it may name a field with a lone surrogate
    return {"error": {"message": printable, "type": kind, "param": None, "code": code}}


def error_response(error: RequestError) -> JSONResponse:
    status = STATUS[error.code]
    return JSONResponse(
        error_body(str(error), error.code), status, {"Retry-After": "1"} if status in (429, 503) else {}
    )


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            cause = f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}"
        elif not isinstance(error.body, dict):
            cause = "the body must be a JSON object, sent with Content-Type: application/json"
        else:
            cause = "; ".join(
                describe_problem(each["loc"][1:], each["type"], each["msg"]) for each in error.errors()[:3]
            )
        return error_response(RequestError(cause))

    @app.exception_handler(HTTPException)
    async def other(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse(error_body(error.detail, "invalid_request"), error.status_code, error.headers)
