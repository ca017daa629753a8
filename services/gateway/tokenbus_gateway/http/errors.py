"""How errors look over HTTP: a status, and a body in the OpenAI API's form, or in TGI's on TGI's routes."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tokenbus_common.errors import ErrorCode, RequestError, describe_problem, explain

STATUS_BY_CODE: dict[ErrorCode, int] = {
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
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
TGI_PATHS = {"/", "/generate", "/generate_stream"}
TGI_ERROR_TYPES: dict[ErrorCode, str] = {"invalid_request": "validation", "overloaded": "overloaded"}
MAX_PROBLEMS_NAMED = 3


def openai_error_body(message: str, code: ErrorCode) -> dict[str, Any]:
    is_client_error = STATUS_BY_CODE[code] < HTTPStatus.TOO_MANY_REQUESTS
    error_type = "invalid_request_error" if is_client_error else "server_error"
    return {"error": {"message": _escape_surrogates(message), "type": error_type, "param": None, "code": code}}


def tgi_error_body(error: RequestError) -> dict[str, Any]:
    return {"error": _escape_surrogates(str(error)), "error_type": TGI_ERROR_TYPES.get(error.code, "generation")}


def _escape_surrogates(message: str) -> str:
    """A message may name a field that has a lone surrogate, which UTF-8 cannot encode."""
    return message.encode(errors="backslashreplace").decode()


def error_response(error: RequestError, path: str = "") -> JSONResponse:
    """The response in the form of the API that `path` belongs to."""
    status = STATUS_BY_CODE[error.code]
    headers = HEADERS_BY_STATUS.get(status)
    if path not in TGI_PATHS:
        return JSONResponse(openai_error_body(str(error), error.code), status, headers)
    if status == HTTPStatus.BAD_REQUEST:
        status = HTTPStatus.UNPROCESSABLE_ENTITY
    return JSONResponse(tgi_error_body(error), status, headers)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def on_request_error(request: Request, error: RequestError) -> JSONResponse:
        return error_response(error, request.scope["path"])

    @app.exception_handler(ValidationError)
    async def on_invalid_inference_request(request: Request, error: ValidationError) -> JSONResponse:
        """Raised by a route while it converts its body to an InferenceRequest."""
        return error_response(RequestError(explain(error)), request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def on_invalid_body(request: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(RequestError(_explain_invalid_body(error)), request.scope["path"])

    @app.exception_handler(HTTPException)
    async def on_http_exception(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse(openai_error_body(error.detail, "invalid_request"), error.status_code, error.headers)


def _explain_invalid_body(error: RequestValidationError) -> str:
    problems = error.errors()[:MAX_PROBLEMS_NAMED]
    first = problems[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}"
    if not isinstance(error.body, dict):
        return "the body must be a JSON object, sent with Content-Type: application/json"
    # Every location begins with "body", which is left out.
    return "; ".join(describe_problem(problem["loc"][1:], problem["type"], problem["msg"]) for problem in problems)
