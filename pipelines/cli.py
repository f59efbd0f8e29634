"""`couplformer COMMAND ...`. Command modules import torch, Ray and MLflow only once they run, so help is instant."""

import argparse
import contextlib
import errno
import gc
import importlib.metadata
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from pipelines.runtime.console.output import for_terminal, route_logs
from pipelines.runtime.errors import RunFailedError, is_users_mistake, without_password
from pipelines.runtime.import_path import search_last

COMMANDS = (
    "prepare",
    "train",
    "evaluate",
    "predict",
    "analyze",
    "benchmark",
    "export",
    "convert",
    "sweep",
    "workflow",
    "runs",
    "clean",
    "ui",
)
INTERRUPTED = 130
# Applied unless the user has chosen otherwise.
QUIET_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its status. Without `arguments` it is the program's own, and an interrupt ends that."""
    if arguments is None:
        return _as_program(sys.argv[1:])
    parser, commands = _parsers()
    if not arguments or arguments[0] not in commands:
        parser.parse_args(arguments)
    command = commands[arguments[0]]
    words = command.parse_intermixed_args(arguments[1:])
    options = words.module.Options.from_words(words, command)
    _set_up_process()
    try:
        with _stdout_to_stderr():
            output = words.module.run(options)
    except KeyboardInterrupt as interrupt:
        print(interrupt.args[0] if interrupt.args else "Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        disk_is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        if not (disk_is_full or isinstance(error, RunFailedError) or is_users_mistake(error)):
            raise
        print(f"error: {for_terminal(without_password(str(error)))}", file=sys.stderr)
        return 1 if isinstance(error, RunFailedError) else 2
    print(_as_json(output.value) if words.json else for_terminal(output.text))
    return output.status


def _as_json(value: object) -> str:
    """Write `null` for NaN and the infinities. Python has words for them, which JSON lacks."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def run_as_script(file: str) -> None:
    """Make `python pipelines/COMMAND.py ...` the same as `couplformer COMMAND ...`."""
    folder = Path(file).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]  # our files would shadow packages
    sys.exit(_as_program([Path(file).stem, *sys.argv[1:]]))


def _as_program(arguments: list[str]) -> int:
    # PyTorch and MLflow bring many lasting objects. The collector would walk over them often, and again at exit.
    gc.set_threshold(100_000)
    status = main(arguments)
    gc.freeze()
    if status == INTERRUPTED:
        # All is saved, but a thread may still be inside Ray or the S3 client, and would crash when Python unloads them.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    about = "Train, study and deploy vision transformers with coupled attention."
    parser = argparse.ArgumentParser(
        prog="couplformer",
        description=about,
        epilog="`couplformer COMMAND --help` has examples. Start with `couplformer train`.",
    )
    parser.add_argument("--version", action="version", version=f"couplformer {_version()}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    for name in COMMANDS:
        module = importlib.import_module(f"pipelines.{name}")
        text = module.__doc__ or ""
        commands[name] = command = choices.add_parser(
            name, help=text.splitlines()[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.Options.add_to(command)
        command.add_argument("--json", action="store_true", help="print the result as one JSON value")
        command.set_defaults(module=module)
    return parser, commands


def _version() -> str:
    try:
        return importlib.metadata.version("couplformer")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each message, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + for_terminal(without_password(record.getMessage())), file=sys.stderr, flush=True)


def _set_up_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    for name, value in QUIET_DEFAULTS.items():
        os.environ.setdefault(name, value)
    route_logs(_StandardError())
    search_last(os.getcwd())  # for a user's own code
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # a closed terminal, unless under nohup
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send what libraries and child processes print to standard error, to keep standard output for the result."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
