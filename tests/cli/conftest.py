import io
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hybrid.cli import main
from hybrid.report import log
from tests.cli.scripted import scripted_model
from tests.conftest import ROOT, Command
from tests.tiny import KINDS, tiny_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(scripted=scripted_model(folder), **{kind: tiny_model(folder, kind) for kind in KINDS})


class InProcess(Command):
    """The same command without the second or two that a process costs."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, *arguments, stdin=b"", env=None):
        level, interrupt = log.level, signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            patch.setattr(log, "handlers", [])
            patch.setattr(log, "propagate", True)
            for name, value in {"OMP_WAIT_POLICY": "PASSIVE", **(env or {})}.items():
                patch.setenv(name, value)
            try:
                main([str(argument) for argument in arguments])
            finally:
                log.setLevel(level)
                signal.signal(signal.SIGINT, interrupt)
        return subprocess.CompletedProcess(arguments, ending.value.code, *self._capture.readouterr())


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.delenv("LLAMA_SPARSE_PRED_THRESHOLD", raising=False)
    return InProcess(capsys)


@pytest.fixture
def start():
    """Start the command as a process that the test can talk to."""
    processes = []

    def start(*arguments, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        command = [sys.executable, "-m", "hybrid", *map(str, arguments), "-t", "1"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm"}
        interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored signal would be inherited
        processes.append(subprocess.Popen(command, env=environment, bufsize=0, **streams))
        signal.signal(signal.SIGINT, interrupt)
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
