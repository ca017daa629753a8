"""The limits on what HTTP clients may hold of the gateway: connections, bytes and time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectionLimits:
    # Connections beyond one for each of --max-concurrent-requests.
    num_spare_connections: int = 4096
    max_connections: int | None = None  # a fixed number in their place, for a port that serves no inference

    max_header_bytes: int = 32 << 10  # the request line and the headers of one request
    max_headers: int = 128
    max_pipelined_requests: int = 32  # behind the request that is being answered
    max_body_chunks: int = 1 << 16  # each chunk costs a call into Python, however small it is
    max_buffered_body_bytes: int = 256 << 20  # of all connections together

    # The timeouts are in seconds.
    handshake_timeout: float = 10
    header_timeout: float = 30
    # A body may pause for `body_timeout`, and may fall that far behind the least rate.
    body_timeout: float = 30
    min_body_bytes_per_second: int = 1024
    # This is past the idle time of common proxies, which would otherwise send into a closing connection.
    keep_alive_timeout: float = 75
    send_timeout: float = 60  # for a client that reads none of its pending output
    linger_timeout: float = 5  # for a client to read its refusal
