"""A handler for the sandbox's tests. The fork server imports this module, so it stays light."""

import ctypes
import os
import time


def handle(job_input):
    match job_input:
        case b"spin":
            sum(range(10**15))
        case b"allocate":
            bytearray(1 << 30)
        case b"segfault":
            ctypes.string_at(0)
        case b"raise":
            raise ValueError("on purpose")
        case b"nap":
            time.sleep(0.6)
        case b"hang":
            time.sleep(600)
        case b"parent":
            return b"%d" % os.getppid()
    return job_input.upper()


def load():
    return handle


def fail_to_load():
    os._exit(1)
