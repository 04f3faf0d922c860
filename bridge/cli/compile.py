"""Compile a quantized model into an artifact."""

import argparse
import contextlib
import shlex
from typing import TYPE_CHECKING

import bridge
from bridge import terminal
from bridge.cli import data, models, old_flags
from bridge.files import check_writable, replacing
from bridge.relay_ops.errors import InputError

if TYPE_CHECKING:
    import tvm

    from bridge.linker.build import Build

_SOURCE_DUMPS = ("relax", "relay")
_DUMPS = (*_SOURCE_DUMPS, "tir", "ll", "asm", "cuda")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser, takes_state=True)
    models.add_target_arguments(parser, takes_several=True)
    old_flags.add_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", help="default: module.tar, or model.relay")
    add("-f", "--output-format", choices=["so", "relay"], default="so", help="relay: a program for TVM 0.19")
    add(
        "--dump-code",
        metavar="FORMATS",
        default="",
        help=f"write OUTPUT.FORMAT for any of {','.join(_DUMPS)}",
    )
    add("--dump-stages", metavar="FOLDER", help="write each compiler stage's result and time there")
    add("--tuning-records", metavar="PATH", help="use the tilings that `tvmc tune` chose")
    add("--cross-compiler", metavar="CC", help="the C compiler that links the library")
    add("--cross-compiler-options", metavar="FLAGS", default="", help="flags for that compiler")


def run(args: argparse.Namespace) -> int:
    as_relay = args.output_format == "relay"
    output = args.output or ("model.relay" if as_relay else "module.tar")
    formats = _dump_formats(args.dump_code, _SOURCE_DUMPS if as_relay else _DUMPS)
    for path in (output, *(f"{output}.{name}" for name in formats)):
        check_writable(path)
        data.refuse_overwriting(path, args.FILE, args.tuning_records)
    models.model_format(args.FILE, args.model_format)
    models.declared_inputs(args)
    if as_relay and args.tuning_records is not None:
        raise InputError("A Relay program has no kernels, so --tuning-records does not apply to it.")
    try:
        linker_options = shlex.split(args.cross_compiler_options)
    except ValueError as error:
        raise InputError(f"Cannot read --cross-compiler-options: {error}.") from None

    with terminal.progress(args.verbose) as step:
        step("Loading TVM")
        targets = models.chosen_targets(args)
        from bridge import compiler
        from bridge.linker.toolchain import find_linkers
        from bridge.pipeline.stage import Progress, observed
        from bridge.targets.tuning import records

        if "cuda" in formats and targets[0].kind.name != "cuda":
            raise InputError('--dump-code cuda needs a CUDA target, such as "cuda -arch=sm_90".')
        linkers = {} if as_relay else find_linkers(*targets, command=args.cross_compiler)
        tuned = None if args.tuning_records is None else records.read(args.tuning_records)
        with observed(Progress(step)), contextlib.ExitStack() as tracing:
            if args.dump_stages is not None:
                tracing.enter_context(bridge.trace_stages(args.dump_stages))
            step(f"Importing {args.FILE}")
            mod = models.import_model(args)
            dumps = {name: _source(mod, name) for name in formats if name in _SOURCE_DUMPS}
            if as_relay:
                step("Writing Relay")
                _write_text(output, _source(mod, "relay"))
            else:
                builds = compiler.build_model(mod, targets, tuned, terminal.say)
                dumps |= {name: _generated(builds, name) for name in formats if name not in dumps}
                compiler.package(mod, builds, linkers, linker_options).write(output)
        for name, text in dumps.items():
            _write_text(f"{output}.{name}", text)
    terminal.say(f"Wrote {output}")
    return 0


def _dump_formats(text: str, allowed: tuple[str, ...]) -> list[str]:
    formats = text.replace(",", " ").split()
    if unknown := [name for name in formats if name not in allowed]:
        raise InputError(f"--dump-code cannot write {unknown[0]!r}. It takes any of {','.join(allowed)}.")
    return formats


def _source(mod: "tvm.IRModule", name: str) -> str:
    return bridge.to_relay(mod) if name == "relay" else str(mod.script())


def _generated(builds: list["Build"], name: str) -> str:
    if name == "tir":
        return "\n".join(lowered.script() for build in builds for lowered, _ in build.phases)
    from bridge.targets.passes.generate_code import generated_source

    return "\n".join(generated_source(build.code, name) for build in builds)


def _write_text(path: str, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
