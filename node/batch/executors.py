"""Executors for batch commands: local processes or a Dask cluster."""

import faulthandler
import importlib
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from queue import Empty, LifoQueue
from typing import Any

from node.runtime.processes import ChildProcess

WORKER_MEMORY_BYTES = 2**30
MAX_PENDING_TASKS = 512  # saturates a cluster of 100 cores, and bounds memory use
CONNECT_TIMEOUT_SECONDS = 10


class BatchError(Exception):
    """The batch run cannot continue. The message is one line for the user."""


class WorkerCrashError(BrokenExecutor):
    pass


@contextmanager
def open_executor(workers: int | None = None, scheduler: str | None = None) -> Iterator[Executor]:
    """Open an executor on `scheduler`, or with `workers` local processes (None: one per core; 0: in-process)."""
    if scheduler:
        with _open_cluster_executor(scheduler) as executor:
            yield executor
        return
    executor = (
        ThreadPoolExecutor(1) if workers == 0 else IsolatedProcessExecutor(workers or _compute_default_worker_count())
    )
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def submit_in_order[Item, Result](
    executor: Executor, task: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Future[Result]]]:
    """Yield each item with its task's future, in order, with at most MAX_PENDING_TASKS submitted ahead."""
    pending: deque[tuple[Item, Future[Result]]] = deque()
    for item in items:
        pending.append((item, executor.submit(task, item)))
        if len(pending) >= MAX_PENDING_TASKS:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def is_worker_crash(error: BaseException | None) -> bool:
    """Return whether a task failed because its process exited."""
    scheduler = sys.modules.get("distributed.scheduler")
    return isinstance(error, BrokenExecutor) or (scheduler is not None and isinstance(error, scheduler.KilledWorker))


def get_process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def set_process_timeout(timeout_seconds: float | None, parent_process_name: str) -> None:
    """Exit this process after `timeout_seconds`, even in native code; None cancels. No effect in the parent."""
    if get_process_name() == parent_process_name:
        return
    if timeout_seconds is None:
        faulthandler.cancel_dump_traceback_later()
    else:
        faulthandler.dump_traceback_later(timeout_seconds, file=_open_devnull(), exit=True)


class IsolatedProcessExecutor(ThreadPoolExecutor):
    """Runs each task in a child process, whose crash fails only that task.

    In a `ProcessPoolExecutor` a crash fails all pending tasks, and the caller's script needs a `__main__` guard.
    """

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count)
        self._children: list[ChildProcess] = []
        self._idle_children: LifoQueue[ChildProcess] = LifoQueue()
        for _ in range(min(worker_count, 2)):  # these import their libraries concurrently with the parent
            self._idle_children.put(self._start_child())

    def submit[Result](self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return super().submit(self._run_in_child, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=not cancel_futures, cancel_futures=cancel_futures)
        for child in self._children:
            child.process.kill()
        super().shutdown()
        for child in self._children:
            child.stop_process()

    def _start_child(self) -> ChildProcess:
        child = ChildProcess("batch", f"{__name__}:_serve_tasks")
        self._children.append(child)
        return child

    def _run_in_child(self, *task: Any) -> Any:
        try:
            child = self._idle_children.get_nowait()
        except Empty:
            child = self._start_child()
        child.send_message(task)
        try:
            succeeded, outcome = child.pipe.recv()
        except EOFError, OSError:
            child.stop_process(grace_seconds=1)
            raise WorkerCrashError(f"a worker ended with {child.describe_exit_status()}") from None
        self._idle_children.put(child)
        if not succeeded:
            raise outcome
        return outcome


def _serve_tasks(pipe: Connection) -> None:
    importlib.import_module("node.assessment")
    while True:
        function, args, kwargs = pipe.recv()
        try:
            outcome = True, function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - the caller's future raises it
            outcome = False, error
        pipe.send(outcome)


@contextmanager
def _open_cluster_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise BatchError("a scheduler needs Dask: install mammocad[cluster]") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BatchError(f"no Dask scheduler is reachable at {address}") from error
    try:
        yield client.get_executor(pure=False)
    finally:
        with suppress(OSError):
            client.close()


def _compute_default_worker_count() -> int:
    import psutil

    core_count = os.process_cpu_count() or 1
    return max(1, min(core_count, int(psutil.virtual_memory().available) // WORKER_MEMORY_BYTES))


@cache
def _open_devnull() -> int:
    return os.open(os.devnull, os.O_WRONLY)
