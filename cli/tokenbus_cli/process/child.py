"""A supervised process, from the inside: `python -m tokenbus_cli.process.child ROLE`.

Its standard input is a socket, the lifeline, with lines of JSON: settings come in, and beats and a fatal error go out.
The lifeline closes when the supervisor ends, however that happens, and this process ends with it.
"""

import json
import os
import socket
import sys
import threading
import traceback
from contextlib import suppress

from tokenbus_common.errors import FatalError


def main() -> None:
    lifeline = socket.socket(fileno=0)
    settings = lifeline.makefile("rb").readline()
    threading.Thread(target=_end_with_supervisor, args=(lifeline,), daemon=True).start()
    status = 1
    try:
        from tokenbus_cli.process.service import Service, run_service

        run_service(Service.model_validate_json(settings), lifeline)
        status = 0
    except FatalError as error:
        lifeline.sendall(json.dumps({"fatal": str(error)}).encode() + b"\n")
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)  # the teardown of a faulted device or a broken collective can hang


def _end_with_supervisor(lifeline: socket.socket) -> None:
    with suppress(OSError):
        lifeline.recv(1)
    os._exit(1)


if __name__ == "__main__":
    main()
