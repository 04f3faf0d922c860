"""Search for faster tilings of a model's layers, and record them for `compile`."""

import argparse
import re
from typing import Any

import bridge
from bridge import terminal
from bridge.cli import data, models, old_flags, rpc
from bridge.files import check_writable
from bridge.relay_ops.errors import InputError
from bridge.tables import format_table

_PASSED_ON = (
    "tuning_records",
    "trials",
    "seconds",
    "early_stopping",
    "number",
    "repeat",
    "timeout",
    "threads",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser, takes_state=True)
    models.add_target_arguments(parser)
    old_flags.add_arguments(parser)
    add = parser.add_argument
    count: dict[str, Any] = {"type": terminal.positive_integer, "metavar": "N"}
    seconds: dict[str, Any] = {"type": terminal.positive_seconds, "metavar": "SECONDS"}
    add("-o", "--output", required=True, help="the file of records; one that exists is resumed and added to")
    add("--tuning-records", metavar="PATH", help="earlier records to resume from")
    add("--trials", **count, help="the most tilings to try, over all layers (default: 1000)")
    add("--seconds", **seconds, help="stop after about this long (default: no limit)")
    add("--early-stopping", **count, help="leave a task after N trials in a row with no gain")
    add("--number", **count, help="the calls in one measurement (default: 10)")
    add("--repeat", **count, help="the measurements in one trial (default: 3)")
    add("--timeout", **seconds, help="the limit on compiling or measuring a kernel (default: 10)")
    add("--threads", **count, help="as many as the model will run with (default: as for `tvmc run`)")
    add("--tasks", default="all", help='which to tune, as in "0,2,5-7"; "list" prints them (default: all)')
    rpc.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_writable(args.output)
    data.refuse_overwriting(args.output, args.FILE)
    models.model_format(args.FILE, args.model_format)
    ranges = None if args.tasks in ("all", "list") else _task_ranges(args.tasks)
    with terminal.progress(args.verbose) as step:
        step("Loading TVM")
        target = models.chosen_target(args)
        from bridge.pipeline import plan
        from bridge.relay_ops.ir.state import first_call
        from bridge.targets.kernel.search_space import summary
        from bridge.targets.tuning.tasks import find_tasks
        from bridge.tuning.session import tunable_backend

        backend = tunable_backend(target)
        rpc.chosen_pool(args)
        step(f"Importing {args.FILE}")
        mod = models.import_model(args, assumes_one_sample=True)
        found = [] if args.tasks == "all" else find_tasks(plan(first_call(mod), backend))[0]
        if args.tasks == "list":
            rows = [
                [str(i), task.op, summary(task.space.problem), " ".join(task.layers)]
                for i, task in enumerate(found)
            ]
            report = format_table(["task", "op", "shape", "layers"], rows, [0])
        else:
            options = {name: getattr(args, name) for name in _PASSED_ON if getattr(args, name) is not None}
            if ranges is not None:
                options["tasks"] = _numbers(ranges, len(found))
            remote = {"rpc_tracker": args.rpc_tracker, "rpc_key": args.rpc_key}
            try:
                report = str(bridge.tune(mod, target, output=args.output, progress=step, **options, **remote))
            except KeyboardInterrupt:
                terminal.say(f"The records so far are in {args.output}. The same command resumes from them.")
                raise
    print(report)
    if args.tasks != "list":
        terminal.say(f"Wrote {args.output}. Give it to `tvmc compile` as --tuning-records.")
    return 0


def _task_ranges(text: str) -> list[tuple[int, int | None]]:
    """First and last numbers. As in TVM 0.19, a range may leave out either end."""
    ranges: list[tuple[int, int | None]] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{0,9})(-([0-9]{0,9}))?", item.strip())
        if (
            not match
            or not (match[1] or match[3])
            or (match[1] and match[3] and int(match[1]) > int(match[3]))
        ):
            raise InputError(
                f'Cannot read --tasks {text!r}. It takes "all", "list", or numbers as in "0,2,5-7".'
            )
        last = match[3] if match[2] else match[1]
        ranges.append((int(match[1] or 0), int(last) if last else None))
    return ranges


def _numbers(ranges: list[tuple[int, int | None]], count: int) -> set[int]:
    """The ends are always included, so that `tune` refuses one that is not a task."""
    ends = {end for span in ranges for end in span if end is not None}
    return ends | {
        i for i in range(count) for first, last in ranges if first <= i <= (i if last is None else last)
    }
