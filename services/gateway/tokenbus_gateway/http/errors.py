"""How errors look over HTTP: a status, and a body in OpenAI's form, or in Anthropic's or TGI's on their routes."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException

from tokenbus_common.errors import MAX_PROBLEMS_SHOWN, PROMPT_TOO_LONG, ErrorCode, RequestError, describe_problem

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
# OpenAI's and Anthropic's clients would otherwise retry a passed deadline, and a request that has crashed services.
NO_RETRY_HEADERS = {"X-Should-Retry": "false"}
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer", **NO_RETRY_HEADERS},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
TGI_PATHS = {"/", "/generate", "/generate_stream"}
TGI_ERROR_TYPES: dict[ErrorCode, str] = {"invalid_request": "validation", "overloaded": "overloaded"}
OPENAI_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}  # by status
ANTHROPIC_PATH_PREFIX = "/v1/messages"
ANTHROPIC_ERROR_TYPES = {  # by status
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def openai_error_body(error: RequestError) -> dict[str, Any]:
    error_type = OPENAI_ERROR_TYPES.get(STATUS_BY_CODE[error.code], "invalid_request_error")
    message = _escape_surrogates(str(error))
    code = "context_length_exceeded" if message.startswith(PROMPT_TOO_LONG) else error.code
    return {"error": {"message": message, "type": error_type, "param": error.param, "code": code}}


def anthropic_error_body(error: RequestError, status: int | None = None) -> dict[str, Any]:
    error_type = ANTHROPIC_ERROR_TYPES.get(status or STATUS_BY_CODE[error.code], "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": _escape_surrogates(str(error))}}


def tgi_error_body(error: RequestError) -> dict[str, Any]:
    return {"error": _escape_surrogates(str(error)), "error_type": TGI_ERROR_TYPES.get(error.code, "generation")}


def _escape_surrogates(message: str) -> str:
    """A message may name a field that has a lone surrogate, which UTF-8 cannot encode."""
    return message.encode(errors="backslashreplace").decode()


def error_response(error: RequestError, path: str = "") -> JSONResponse:
    """The response in the form of the API that `path` belongs to."""
    status = STATUS_BY_CODE[error.code]
    headers = HEADERS_BY_STATUS.get(status, NO_RETRY_HEADERS)
    if error.retry_after:
        headers = {"Retry-After": str(error.retry_after)}
    if path.startswith(ANTHROPIC_PATH_PREFIX):
        return JSONResponse(anthropic_error_body(error), status, headers)
    if path not in TGI_PATHS or error.code == "unauthorized":
        return JSONResponse(openai_error_body(error), status, headers)
    if status == HTTPStatus.BAD_REQUEST:
        status = HTTPStatus.UNPROCESSABLE_ENTITY
    return JSONResponse(tgi_error_body(error), status, headers)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def on_request_error(request: Request, error: RequestError) -> JSONResponse:
        if log_entry := request.scope.get("log_entry"):  # --metrics-port logs no requests
            log_entry.set_error(error)
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def on_http_exception(request: Request, exception: HTTPException) -> JSONResponse:
        """Raised by the router, for an unknown path or method."""
        error = RequestError(exception.detail)
        is_anthropic_path = request.scope["path"].startswith(ANTHROPIC_PATH_PREFIX)
        body = anthropic_error_body(error, exception.status_code) if is_anthropic_path else openai_error_body(error)
        return JSONResponse(body, exception.status_code, exception.headers)


def to_request_error(error: RequestValidationError | ValidationError | HTTPException) -> RequestError:
    """Words an error that came up while a route read its body, or converted it to an InferenceRequest."""
    match error:
        case RequestValidationError():
            return RequestError(_explain_invalid_body(error))
        case ValidationError():
            return RequestError(_explain_invalid_conversion(error))
        case HTTPException():
            is_too_large = error.status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
            return RequestError(error.detail, "too_large" if is_too_large else "invalid_request")


def _explain_invalid_body(error: RequestValidationError) -> str:
    problems = error.errors()[:MAX_PROBLEMS_SHOWN]
    first = problems[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}"
    if not isinstance(error.body, dict):
        return "the body must be a JSON object, sent with Content-Type: application/json"
    return "; ".join(describe_problem(_path_in_body(problem, error.body), problem) for problem in problems)


def _path_in_body(problem: ErrorDetails, body: Any) -> tuple[int | str, ...]:
    """The problem's location without the parts that the client did not write, such as a union's member names."""
    location = problem["loc"][1:]  # Every location begins with "body".
    missing_field = location[-1:] if problem["type"] == "missing" else ()
    path: list[int | str] = []
    value = body
    for part in location[: len(location) - len(missing_field)]:
        is_key = isinstance(value, dict) and part in value
        is_index = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if is_key or is_index:
            path.append(part)
            value = value[part]
    return (*path, *missing_field)


def _explain_invalid_conversion(error: ValidationError) -> str:
    descriptions = []
    for problem in error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS_SHOWN]:
        location = problem["loc"]
        if location[:1] in (("chat",), ("sampling",)):  # No HTTP body has these groups.
            location = location[1:]
        descriptions.append(describe_problem(location, problem))
    return "; ".join(descriptions)
