"""The entry point of a supervised process: `python -m tokenbus_cli.process.child ROLE`.

Standard input is the control socket, which carries lines of JSON: the ServiceSpec and its later versions come in, and
heartbeats and a fatal error go out. The socket closes when the supervisor ends, however that happens, and this process
then ends too.
"""

import json
import os
import socket
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue

from tokenbus_common.errors import FatalError, NoRoomError
from tokenbus_common.logs import flush_logs

STDIN_FILENO = 0


def main() -> None:
    control_socket = socket.socket(fileno=STDIN_FILENO)
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_until_supervisor_ends, args=(control_socket, lines), daemon=True).start()
    exit_status = 1
    try:
        from tokenbus_cli.process.service import ServiceSpec, run_service

        specs = map(ServiceSpec.model_validate_json, iter(lines.get, None))
        run_service(next(specs), control_socket, later_specs=specs)
        exit_status = 0
    except FatalError as error:
        report = {"fatal": str(error), "lacks_room": isinstance(error, NoRoomError)}
        control_socket.sendall(json.dumps(report).encode() + b"\n")
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    flush_logs()
    os._exit(exit_status)  # skips the teardown, which can hang on a faulted device or a broken collective


def _read_until_supervisor_ends(control_socket: socket.socket, lines: SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        for line in control_socket.makefile("rb"):
            lines.put(line)
    os._exit(1)


if __name__ == "__main__":
    main()
