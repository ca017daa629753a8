"""The client of a tokenbus server, over ZeroMQ."""

from tokenbus.client import AsyncClient, Client
from tokenbus.errors import (
    AuthenticationError,
    InvalidRequestError,
    LaunchError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    TokenbusError,
    UnavailableError,
)
from tokenbus.images import image_part
from tokenbus.launcher import LaunchedClient, launch
from tokenbus.piece import Logprob, Piece, ToolCall, Usage
from tokenbus.ranking import Ranked
from tokenbus.streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "Client",
    "InvalidRequestError",
    "LaunchError",
    "LaunchedClient",
    "Logprob",
    "OverloadedError",
    "Piece",
    "Ranked",
    "RequestTimeoutError",
    "ServerError",
    "Stream",
    "TokenbusError",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "image_part",
    "launch",
]
