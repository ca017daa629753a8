"""ZeroMQ's own pings, which tell a frozen process or a cut link from a process that is only busy.

A heartbeat needs the GIL, and on a busy machine one native call can hold the GIL for many seconds. ZeroMQ's I/O thread
answers a ping without it. The hub pings on its PULL socket: nothing else travels in that direction, so a ping never
waits behind a backlog. Each ping also tells the member how long to wait for the next before it hangs up.
"""

import zmq
from zmq.utils.monitor import recv_monitor_message

from tokenbus_common.bus.address import Socket
from tokenbus_common.bus.heartbeat import HEARTBEATS_PER_TIMEOUT

MAX_TTL_MS = 65_500  # libzmq keeps a ping's time to live in 16 bits, and a longer one wraps around
MONITOR_ENDPOINT = "inproc://pings"


class Pinger:
    """Makes `socket`, which must not be bound yet, close any connection that is unresponsive for `timeout` seconds."""

    def __init__(self, socket: Socket, timeout: float) -> None:
        timeout_ms = int(1000 * timeout)
        interval_ms = timeout_ms // HEARTBEATS_PER_TIMEOUT
        socket.heartbeat_ivl = interval_ms
        socket.heartbeat_timeout = timeout_ms - interval_ms
        if timeout_ms <= MAX_TTL_MS:
            socket.heartbeat_ttl = timeout_ms
        socket.monitor(MONITOR_ENDPOINT, zmq.EVENT_DISCONNECTED)
        self._socket = socket
        self._monitor: Socket = socket.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # a full queue would block the I/O thread
        self._monitor.connect(MONITOR_ENDPOINT)

    def take_closed_connections(self) -> set[int]:
        """The connections that have closed since the last call, as `connection_of` names them."""
        closed = set()
        while self._monitor.poll(0):
            closed.add(int(recv_monitor_message(self._monitor)["value"]))
        return closed

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)


def connection_of(frame: zmq.Frame) -> int:
    """The descriptor of the connection on which `frame` arrived. A later connection may get the same one."""
    return int(frame.get(zmq.SRCFD))
