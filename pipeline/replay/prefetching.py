"""Makes samples on a thread, before they are asked for."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Keeps `depth` results ready, made one after another on a thread that starts with the first request."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._ahead: deque[Future[T]] = deque()
        self._pool: ThreadPoolExecutor | None = None

    def next(self, make: Callable[[], T]) -> T:
        self._pool = self._pool or ThreadPoolExecutor(1, "rlpipe-prefetch")
        while len(self._ahead) <= self._depth:
            self._ahead.append(self._pool.submit(make))
        try:
            return self._ahead.popleft().result()
        except BaseException:
            self.discard()  # Or the same error would come again after its cause has gone.
            raise

    def settle(self) -> None:
        wait(self._ahead)

    def discard(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._ahead = None, deque()
