"""Hybrid runs a language model on a PC whose GPU is too small for it, with the same bits wherever it runs.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hybrid.errors import HybridError

if TYPE_CHECKING:
    from hybrid.api import Model, load
    from hybrid.engine.generation import Generation, Token
    from hybrid.engine.sampling import Sampling

__all__ = ["Generation", "HybridError", "Model", "Sampling", "Token", "load"]

_HOMES = {
    "Model": "api",
    "load": "api",
    "Generation": "engine.generation",
    "Token": "engine.generation",
    "Sampling": "engine.sampling",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `hybrid --help` does not wait for Numba."""
    if name not in _HOMES:
        raise AttributeError(f"module 'hybrid' has no attribute {name!r}")
    return getattr(import_module(f"hybrid.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
