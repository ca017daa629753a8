"""The client of a tokenbus server, over ZeroMQ."""

from tokenbus.client import AsyncClient, AsyncStream, Client, Stream
from tokenbus.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    TokenbusError,
    UnavailableError,
)
from tokenbus.piece import Piece, Usage

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "InvalidRequestError",
    "OverloadedError",
    "Piece",
    "RequestTimeoutError",
    "ServerError",
    "Stream",
    "TokenbusError",
    "UnavailableError",
    "Usage",
]
