"""Running the work on a large body on a thread, so that the event loop goes on serving streams.

The work must change nothing that the loop uses meanwhile. It cannot be cancelled once it has begun.
"""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from corral_gateway.errors import GatewayError

T = TypeVar("T")
Args = TypeVarTuple("Args")

_INLINE_BYTES = 2**17
# The loop waits this long for the interpreter at each of its events. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0002
# A second thread would finish nothing sooner, and would take the loop's turns.
_worker = ThreadPoolExecutor(1, "large-bodies")


async def offload(size: int, work: Callable[[*Args], T], *args: *Args) -> T:
    """The result of `work`, which reads about `size` bytes."""
    if size < _INLINE_BYTES:
        return work(*args)
    result = await asyncio.get_running_loop().run_in_executor(_worker, _run, work, args)
    if isinstance(result, GatewayError):
        try:
            raise result
        finally:
            del result  # or its traceback would lead back to it
    return result


def _run(work: Callable[[*Args], T], args: tuple[*Args]) -> T | GatewayError:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        return work(*args)
    except GatewayError as error:
        return error.detached()  # raised into the future, it would form a cycle with that, and keep the body
    finally:
        sys.setswitchinterval(usual)
