"""Dynamic batching of concurrent requests."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future


class RequestBatcher[Input, Output]:
    """A queue whose inputs are passed to `process_batch` together, at most `max_batch_size` at a time.

    A batch consists of the inputs that arrived while `executor` was busy, so a lone request never waits.
    """

    def __init__(
        self,
        process_batch: Callable[[list[Input]], Sequence[Output]],
        executor: Executor,
        max_batch_size: int,
    ) -> None:
        self._process_batch = process_batch
        self._executor = executor
        self._max_batch_size = max_batch_size
        self._queue: deque[tuple[Input, Future[Output]]] = deque()

    async def process_input(self, value: Input) -> Output:
        future: Future[Output] = Future()
        self._queue.append((value, future))
        self._executor.submit(self._process_queue)
        return await asyncio.wrap_future(future)

    def _process_queue(self) -> None:
        requests: list[tuple[Input, Future[Output]]] = []
        with contextlib.suppress(IndexError):  # the queue is empty
            while len(requests) < self._max_batch_size:
                value, future = self._queue.popleft()
                if future.set_running_or_notify_cancel():
                    requests.append((value, future))
        if requests:
            self._process_requests(requests)

    def _process_requests(self, requests: list[tuple[Input, Future[Output]]]) -> None:
        try:
            outputs = self._process_batch([value for value, _ in requests])
        except Exception as error:
            if len(requests) == 1:
                requests[0][1].set_exception(error)
            else:  # one input may have caused the error, which must not fail other clients' requests
                for request in requests:
                    self._process_requests([request])
        else:
            for (_, future), output in zip(requests, outputs, strict=True):
                future.set_result(output)
