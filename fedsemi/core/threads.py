"""Using several cores without changing any sum.

A torch operation on several threads adds in an order that depends on their number. So every operation runs on
one thread, and whole tasks run side by side; torch releases the interpreter's lock while it computes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from fedsemi.core.kernels import kernels_restored, use_repeatable_kernels

# Past this many, threads mostly wait for the interpreter's lock.
MOST_THREADS = 4


def work_on_one_thread() -> None:
    torch.set_num_threads(1)
    use_repeatable_kernels()
    # Once glibc has freed a block this large, it keeps smaller ones for reuse instead of mapping new pages for each.
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


@contextmanager
def one_thread_per_task() -> Iterator[int]:
    """Yields the number of cores that torch would have used."""
    cores = torch.get_num_threads()
    with kernels_restored():
        work_on_one_thread()
        try:
            yield cores
        finally:
            torch.set_num_threads(cores)


def in_threads[Item, Outcome](
    task: Callable[[Item], Outcome], items: Iterable[Item], threads: int
) -> Iterator[Outcome]:
    """Like `map`. Few tasks are ever queued, so an interruption takes effect soon."""
    if threads <= 1:
        yield from map(task, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    running: deque[Future[Outcome]] = deque()
    try:
        for item in items:
            running.append(pool.submit(task, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
