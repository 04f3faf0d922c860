"""A process in which a crash or a hang costs one job."""

import struct
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from tvm.support.popen_pool import PopenWorker

from bridge.relay_ops.errors import BridgeError

Result = TypeVar("Result")


class JobError(Exception):
    """A job crashed, ran out of time or raised. The message says which, in one line."""

    @staticmethod
    def of(error: Exception) -> "JobError":
        """Whatever the compiler raises for one tiling is that trial's outcome."""
        reason = str(error).strip().rpartition("\n")[2]
        return JobError(f"raised {type(error).__name__}: {reason:.300}")


class Worker:
    def __init__(self) -> None:
        path = list(sys.path)

        def start() -> None:
            """Import the jobs outside any time limit. A nested function is pickled by value, so it needs no import."""
            sys.path[:] = path
            __import__("bridge.tuning.jobs")

        self._process = PopenWorker(start)

    def call(self, timeout: float | None, job: Callable[..., Result], *arguments: Any) -> Result:
        """Our own errors and all warnings arrive as they were raised."""
        try:
            self._process.send(_attempt, (job, arguments), timeout=timeout)
            result, raised = self._process.recv()
        except TimeoutError:
            raise JobError(f"took more than {timeout:.3g} s") from None
        except ChildProcessError:
            raise JobError("crashed") from None
        except struct.error:
            raise JobError("is over the 2 GiB that can be sent to the worker process") from None
        for message in raised:
            warnings.warn(message, stacklevel=1)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()


def _attempt(job: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = job(*arguments)
        except BridgeError as error:
            result = type(error)(str(error))
        except Exception as error:
            result = JobError.of(error)
    return result, [str(warning.message) for warning in caught]
