"""The entry point of a supervised process: `python -m tokenbus_cli.process.child ROLE`.

Standard input is the control socket, which carries lines of JSON: the ServiceSpec comes in, and heartbeats and a fatal
error go out. The socket closes when the supervisor ends, however that happens, and this process then ends too.
"""

import json
import os
import socket
import sys
import threading
import traceback
from contextlib import suppress

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import flush_logs

STDIN_FILENO = 0


def main() -> None:
    control_socket = socket.socket(fileno=STDIN_FILENO)
    spec_json = control_socket.makefile("rb").readline()
    threading.Thread(target=_exit_with_supervisor, args=(control_socket,), daemon=True).start()
    exit_status = 1
    try:
        from tokenbus_cli.process.service import ServiceSpec, run_service

        run_service(ServiceSpec.model_validate_json(spec_json), control_socket)
        exit_status = 0
    except FatalError as error:
        control_socket.sendall(json.dumps({"fatal": str(error)}).encode() + b"\n")
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    flush_logs()
    os._exit(exit_status)  # skips the teardown, which can hang on a faulted device or a broken collective


def _exit_with_supervisor(control_socket: socket.socket) -> None:
    with suppress(OSError):
        control_socket.recv(1)  # the supervisor sends nothing more, so this returns when the socket closes
    os._exit(1)


if __name__ == "__main__":
    main()
