"""Keeping a window of rows open, and passing on each result as it ends."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing

from tokenbus.window import Window
from tokenbus_cli.batch.input_file import Request
from tokenbus_cli.batch.output_file import Result
from tokenbus_cli.batch.sender import Refusal, Sender
from tokenbus_cli.batch.settings import SendSettings

MAX_OPEN_BYTES = 128 << 20  # once the open requests have this much, no further one is sent

Sending = asyncio.Task[Result | Refusal]


async def send_all(
    requests: Iterator[Request],
    settings: SendSettings,
    on_result: Callable[[Result], None],
    notify: Callable[[str], None],
) -> None:
    """Returns when every request has a result. Cancelling it, or a FatalError, cancels the open requests."""
    window = Window(settings.max_concurrency)
    open_requests: dict[Sending, Request] = {}
    num_open_bytes = 0
    refused: deque[Request] = deque()
    ended: asyncio.Queue[Sending] = asyncio.Queue()
    is_waiting_for_room = False

    async with aclosing(Sender(settings, notify)) as sender:
        try:
            while True:
                while window.has_room and num_open_bytes < MAX_OPEN_BYTES:
                    request = refused.popleft() if refused else next(requests, None)
                    if request is None:
                        break
                    task = asyncio.create_task(sender.send(request))
                    task.add_done_callback(ended.put_nowait)
                    open_requests[task] = request
                    num_open_bytes += len(request.body)
                    window.on_sent()
                if not open_requests:
                    return

                task = await ended.get()
                request = open_requests.pop(task)
                num_open_bytes -= len(request.body)
                outcome = task.result()
                if isinstance(outcome, Result):
                    window.on_ended()
                    is_waiting_for_room = False
                    on_result(outcome)
                    continue
                window.on_refused()
                refused.append(request)
                if not open_requests:
                    if not is_waiting_for_room:
                        notify(f"waiting for {settings.url}: it is full (429)")
                    is_waiting_for_room = True
                    await asyncio.sleep(outcome.retry_after)
        finally:
            for task in open_requests:
                task.cancel()
            await asyncio.gather(*open_requests, return_exceptions=True)
