"""The one log line of an HTTP request or an SDK request, however many choices it has."""

import secrets
import time
from dataclasses import dataclass, field

from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left before the response began
# The message of any other error may quote the request, as a chat template's complaint does.
CODES_WITH_LOGGED_CAUSE = {"deadline", "overloaded", "draining", "unavailable", "internal"}


def new_request_id() -> str:
    return secrets.token_hex(16)


@dataclass
class LogEntry:
    """A frontend makes it and writes it. In between, the table adds what each choice has used."""

    x_request_id: str = field(default_factory=new_request_id)
    start_time: float = field(default_factory=time.monotonic)
    model: str = ""
    adapter: str | None = None
    tenant: str = ""  # as in the metrics' label
    first_choice_id: str | None = None  # the id in the response's body, and in other services' lines
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_completion_tokens: int = 0
    is_cancelled: bool = False
    connection_status: int | None = None  # of a refusal that the connection sent in the application's place
    # The error itself is not kept, since its traceback would keep the request's body in memory.
    error_code: str | None = None
    error_param: str | None = None
    error_cause: str | None = None

    def set_error(self, error: RequestError) -> None:
        """Only the first error counts."""
        if self.error_code:
            return
        self.error_code = error.code
        self.error_param = error.param
        if error.code in CODES_WITH_LOGGED_CAUSE:
            self.error_cause = str(error)

    def write(self, route: str, status: int) -> None:
        details = {
            "adapter": self.adapter,
            "param": self.error_param,
            "cause": self.error_cause,
            "request": self.first_choice_id,
        }
        log.info(
            "request",
            route=route,
            model=self.model,
            tenant=self.tenant,
            status=status,
            outcome=self.error_code or ("cancelled" if self.is_cancelled else "finished"),
            prompt_tokens=self.num_prompt_tokens,
            cached_tokens=self.num_cached_tokens,
            completion_tokens=self.num_completion_tokens,
            seconds=round(time.monotonic() - self.start_time, 3),
            x_request_id=self.x_request_id,
            **{name: value for name, value in details.items() if value},
        )
