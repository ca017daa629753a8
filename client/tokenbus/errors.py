"""The ways in which a call can fail."""


class TokenbusError(Exception):
    """The base of every error of this package."""

    index: int | None = None  # of the input that failed, in `batch` and `embed`


class InvalidRequestError(TokenbusError, ValueError):
    """The request is wrong, and would fail again."""


class AuthenticationError(TokenbusError):
    """The server needs an `api_key`, and none or a wrong one was given."""


class OverloadedError(TokenbusError):
    """The server has as many open requests as it takes, or the tenant has used its tokens. Try again later."""

    retry_after: float | None = None  # seconds, if the server knows when it will take the request


class UnavailableError(TokenbusError, ConnectionError):
    """No gateway answers, or the server has lacked one of its services for too long."""


class RequestTimeoutError(TokenbusError, TimeoutError):
    """The call's `timeout` or `deadline` has passed, and its request is cancelled."""


class ServerError(TokenbusError):
    """The server failed on this request."""


class LaunchError(TokenbusError):
    """`launch` could not start a server."""


ERROR_BY_CODE: dict[str, type[TokenbusError]] = {
    "invalid_request": InvalidRequestError,
    "unauthorized": AuthenticationError,
    "unknown_model": InvalidRequestError,
    "too_large": InvalidRequestError,
    "deadline": RequestTimeoutError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
}
