"""`tvmc`. A command is a module with `add_arguments(parser)` and `run(args) -> int`.

Its docstring is its help. It imports torch and TVM only inside `run`, so that `--help` is quick.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from bridge import BridgeError, __version__, terminal

_COMMANDS = ["compile", "run", "tune", "inspect", "compare", "benchmark"]
_BAD_INPUT, _MISSING_PACKAGE = 4, 5  # As in TVM 0.19.
_OPTIONAL = {"torch", "onnx", "onnxruntime"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvmc", description="Compile and run quantized models with TVM.")
    parser.add_argument("--version", action="version", version=f"tvm-qnn-bridge {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help="log each step"
        )
        command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # The value of an unknown flag is taken for the file, which then seems to be the extra one.
        parser.error(
            f"unrecognized arguments: {' '.join([name for name in unknown if name.startswith('-')] or unknown)}"
        )

    try:
        with warnings.catch_warnings():
            warnings.showwarning = terminal.show_warning
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            warnings.filterwarnings("ignore", module=r"torch\b")
            warnings.filterwarnings("ignore", message=".*deprecated")
            status: int = args.run(args)
            sys.stdout.flush()
            return status
    except BridgeError as error:
        terminal.say(f"Error: {error}")
        return _BAD_INPUT
    except ModuleNotFoundError as error:
        if error.name not in _OPTIONAL:
            raise
        terminal.say(f"Error: this needs the package {error.name}. Install it: pip install {error.name}")
        return _MISSING_PACKAGE
    except KeyboardInterrupt:
        terminal.say("Interrupted.")
        return 130
    except BrokenPipeError:  # As under `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
