"""Notices and progress bars. Both go to stderr, so that stdout holds results alone."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("hybrid")
"""A fallback is a warning, which Python prints even if logging is not set up. The rest is info."""


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar by some amount. The bar shows on a terminal only."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
