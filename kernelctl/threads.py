"""This module runs work in threads. It is for work that mostly waits, on a GPU or another machine."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(work: Callable[[T], R], items: Iterable[T], width: Callable[[], int]) -> Iterator[R]:
    """Yield the result of `work` for each item, in order, with up to `width()` items under way at once.

    An item is not drawn until there is room for it. The first error is raised at once, and the threads are daemons,
    so neither an error nor Ctrl-C waits for the others.
    """
    finished: queue.SimpleQueue[Future[R]] = queue.SimpleQueue()
    unreported: list[Future[R]] = []
    running = 0

    def run(item: T, future: Future[R]) -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)
        finished.put(future)

    def until(has_room: Callable[[], bool]) -> Iterator[R]:
        nonlocal running
        while running and not (has_room() and finished.empty()):
            finished.get().result()
            running -= 1
            while unreported and unreported[0].done():
                yield unreported.pop(0).result()

    for item in items:
        if not running and width() <= 1:
            yield work(item)
            continue
        unreported.append(Future())
        threading.Thread(target=run, args=(item, unreported[-1]), daemon=True).start()
        running += 1
        yield from until(lambda: running < width())  # noqa: B023
    yield from until(lambda: False)


def parallel_all(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return the result of `work` for each item, with all of them under way at once."""
    listed = list(items)
    return list(parallel_map(work, listed, listed.__len__))
