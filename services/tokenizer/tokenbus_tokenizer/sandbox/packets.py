"""What the tokenizer and a fork server say to each other. A job's input and output travel in a file in memory."""

from dataclasses import dataclass

from tokenbus_tokenizer.sandbox.job import Limits

MAX_PACKET_BYTES = 4096


@dataclass(frozen=True)
class StartJob:
    """Comes with the descriptor of the job's file."""

    job_id: int
    limits: Limits


@dataclass(frozen=True)
class KillJob:
    job_id: int


@dataclass(frozen=True)
class JobExited:
    """Sent once for every job, also for a killed one."""

    job_id: int
    exit_code: int
