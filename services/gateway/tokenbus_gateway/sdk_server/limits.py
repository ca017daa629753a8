"""The limits of the SDK's port. docs/sdk.md says what a client sees past each."""

from dataclasses import dataclass, replace
from typing import Self

from tokenbus_common.protocol.request import MAX_REQUEST_BYTES
from tokenbus_gateway.images.limits import MAX_EMBEDDED_IMAGE_CHARS


@dataclass(frozen=True)
class ConnectionLimits:
    """The limits on one class of connections: those with a lease, or those without."""

    max_connections: int
    max_frame_bytes: int
    max_unread_bytes: int  # of replies to one connection
    max_total_unread_bytes: int
    max_total_inbound_bytes: int  # of commands that have arrived in part, or wait to be run


@dataclass(frozen=True)
class PortLimits:
    handshake_seconds: float = 15.0
    lease_seconds: float = 15.0
    no_lease_seconds: float = 300.0  # A client may connect long before it says hello.
    linger_seconds: float = 1.0  # for the last replies to leave at shutdown

    # Anyone can connect without a key, so those connections share nothing with the ones that have a lease.
    without_lease: ConnectionLimits = ConnectionLimits(
        max_connections=2048,
        max_frame_bytes=16 << 10,
        max_unread_bytes=64 << 10,
        max_total_unread_bytes=16 << 20,
        max_total_inbound_bytes=64 << 20,
    )
    with_lease: ConnectionLimits = ConnectionLimits(
        max_connections=16384,
        max_frame_bytes=MAX_REQUEST_BYTES + MAX_EMBEDDED_IMAGE_CHARS,
        max_unread_bytes=64 << 20,
        max_total_unread_bytes=256 << 20,
        max_total_inbound_bytes=256 << 20,
    )

    def fitted_to(self, num_free_files: int) -> Self:
        """Lower the numbers of connections to the files that HTTP leaves. An eighth of those stays for the bus."""
        max_with_lease = min(self.with_lease.max_connections, num_free_files * 3 // 4)
        max_without_lease = min(self.without_lease.max_connections, num_free_files // 8)
        return replace(
            self,
            with_lease=replace(self.with_lease, max_connections=max_with_lease),
            without_lease=replace(self.without_lease, max_connections=max_without_lease),
        )
