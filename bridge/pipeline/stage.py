"""A named step of the compiler, and the ways to watch one."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from bridge.files import replacing
from bridge.relay_ops.errors import ArtifactError, reported
from bridge.tables import format_table

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Observer:
    def before(self, name: str) -> None:
        pass

    def after(self, stage: "Stage[..., Any]", result: Any, seconds: float) -> None:
        pass


_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


def _script(result: Any) -> str:
    return str(result.script())


@dataclass(frozen=True)
class Stage(Generic[Arguments, Result]):
    name: str
    run: Callable[Arguments, Result]
    rule: Callable[[Result], Iterable[str]]
    """Names everything in a result that this stage must not leave."""
    dump: Callable[[Result], str] = _script
    task: str = "compile this model"
    """What a user is told cannot be done, if the stage fails."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        observers = _OBSERVERS.get()
        for observer in observers:
            observer.before(self.name)
        with reported(self.task):
            start = time.perf_counter()
            result = self.run(*args, **kwargs)
            seconds = time.perf_counter() - start
            for observer in observers:
                observer.after(self, result, seconds)
        return result


@contextlib.contextmanager
def observed(*observers: Observer) -> Iterator[None]:
    token = _OBSERVERS.set((*_OBSERVERS.get(), *observers))
    try:
        yield
    finally:
        _OBSERVERS.reset(token)


class RuleChecker(Observer):
    def after(self, stage: Stage[..., Any], result: Any, seconds: float) -> None:
        if fault := next(iter(stage.rule(result)), None):
            raise AssertionError(f"the stage {stage.name} left {fault}")


@dataclass
class Progress(Observer):
    show: Callable[[str], None]

    def before(self, name: str) -> None:
        self.show(f"Stage {name}")


class _Trace(Observer):
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.timings: list[tuple[str, float]] = []

    def after(self, stage: Stage[..., Any], result: Any, seconds: float) -> None:
        self.timings.append((stage.name, seconds))
        if self.folder is None:
            return
        table = format_table(
            ["stage", "ms"], [[name, f"{1000 * spent:.1f}"] for name, spent in self.timings], [1]
        )
        for name, text in (
            (f"{len(self.timings):02}-{stage.name}", stage.dump(result)),
            ("timings", table + "\n"),
        ):
            with replacing(self.folder / f"{name}.txt") as file:
                file.write(text.encode())


@contextlib.contextmanager
def trace_stages(dump: str | os.PathLike[str] | None = None) -> Iterator[list[tuple[str, float]]]:
    """Watch whatever this thread imports or compiles inside the block, and check each stage against its rule.

    Gives a list that gains each stage's name and seconds. With `dump`, that folder gets each stage's result.
    """
    trace = _Trace(None if dump is None else Path(dump))
    if trace.folder is not None:
        try:
            trace.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArtifactError(f"Cannot make the folder {dump}: {error.strerror or error}.") from None
    with observed(trace, RuleChecker()):  # In this order, a result that breaks its rule is on disk.
        yield trace.timings
