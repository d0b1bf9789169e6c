"""The batches of the next steps, read ahead, and a clean end when one cannot be read.

A save needs all ranks at the same step, but a fault in the data may strike only one of them. So
that rank posts the fault with JAX's coordinator before it starts the step `_LEAD` earlier. Any rank
that is about to start the faulty step has finished that earlier one, which it could not do alone,
and so it finds the post. No rank waits for another on that account.
"""

import json
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxrig.hooks import startup
from jaxrig.train import protocol
from jaxrig.util.errors import UsageError

AHEAD = 2  # batches prepared, and steps dispatched, before they are needed
_LEAD = AHEAD + 1
_POSTS = "jaxrig/unreadable/"


class Unreadable(UsageError):
    """The next step has no batch. Where the run saves, all ranks raise it before the same step."""


def _coordinator() -> Any:
    return startup.coordinator()


def _read(workload: protocol.Workload, number: int, posts: bool) -> Any:
    try:
        return protocol.device_batch(workload, number)
    except UsageError as error:
        if posts:
            fault = json.dumps([number, error.cause, error.details])
            _coordinator().key_value_set(f"{_POSTS}{jax.process_index()}-{number}", fault)
        raise Unreadable(error.cause, **error.details) from None


def _raise_if_posted(number: int) -> None:
    for _, fault in _coordinator().key_value_dir_get(_POSTS):
        step, cause, details = json.loads(fault)
        if step == number:
            raise Unreadable(cause, **details)


def batches(workload: protocol.Workload, numbers: range, saves: bool) -> Generator[Any, None, None]:
    """The caller may have `AHEAD` steps unfinished when it asks for the next batch."""
    posts = saves and jax.process_count() > 1
    ahead = _LEAD + 1 if posts else AHEAD
    with ThreadPoolExecutor(1) as reader:
        reads: deque[Future[Any]] = deque()
        for index, number in enumerate(numbers):
            for later in numbers[index + len(reads) : index + ahead + 1]:
                reads.append(reader.submit(_read, workload, later, posts))
            if posts:
                wait(list(reads)[: _LEAD + 1])
                if index == 0:  # no earlier step has brought the ranks together
                    multihost_utils.sync_global_devices("first batches read")
                _raise_if_posted(number)
            yield reads.popleft().result()
