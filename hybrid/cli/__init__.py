"""The `hybrid` command. Its modules import the engine inside their commands, so that `--help` is quick."""

import logging
import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from hybrid.cli import files, perplexity, placement, run
from hybrid.cli.options import with_groups
from hybrid.errors import HybridError
from hybrid.report import log

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (run.run, placement.split, placement.profile, perplexity.perplexity, files.quantize, files.tokenize):
    app.command()(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hybrid {version('hybrid-infer')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run a language model on a PC whose GPU is too small for it, with the same bits wherever it runs."""


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up each time, since a progress bar wraps it


def _fail(message: object) -> NoReturn:
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # or Python would report it again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(1)


def main() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin on the cores that ours need
    if not log.handlers:
        log.addHandler(_Stderr())
    log.setLevel(logging.INFO)
    log.propagate = False
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace", encoding=None if sys.stdout.isatty() else "utf-8")
    try:
        try:
            app(prog_name="hybrid")
        finally:
            sys.stdout.flush()
    except HybridError as error:
        _fail(error)
    except MemoryError:
        _fail("There is not enough memory. Use a smaller model, context or batch.")
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except KeyboardInterrupt:
        sys.exit(130)
