"""The Python interface. The `hybrid` command is a shell over it."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hybrid.engine.devices import resolve_threads
from hybrid.engine.generation import Generation
from hybrid.engine.placing import Request, choose_placement
from hybrid.engine.sampling import Sampling
from hybrid.engine.session import Session, prompt_tokens
from hybrid.errors import HybridError
from hybrid.formats.gguf_file import open_model_file
from hybrid.formats.locate import locate
from hybrid.kernels.cpu.isa import best_isa
from hybrid.kernels.interface import Floats
from hybrid.model.description import Description, describe
from hybrid.model.options import DEFAULT_BATCH, Options
from hybrid.offline.split import neuron_counts
from hybrid.report import log
from hybrid.sizes import parse_size
from hybrid.text.tokenizer import Tokenizer, load_tokenizer


class Model:
    """Made by `load`. Generations may be interleaved or run from several threads: none changes another's result."""

    def __init__(self, description: Description, tokenizer: Tokenizer, request: Request, threads: int | None) -> None:
        self.path = description.file.path
        self.context = description.context
        self.vocabulary_size = description.vocabulary
        self.threads = resolve_threads(threads)
        self.isa = best_isa().name
        if tokenizer.size != description.vocabulary:
            raise HybridError(
                f"{self.path}: its vocabulary has {tokenizer.size} tokens, and its weights {description.vocabulary}. "
                "Convert the model again."
            )
        if self.context > description.trained_context:
            log.warning(
                "The model was trained on %d positions, and may ramble beyond them.", description.trained_context
            )
        self._tokenizer = tokenizer
        self._session = Session(description, choose_placement(description, request, threads), threads)

    def tokenize(self, text: str, *, add_bos: bool = True, parse_special: bool = True) -> list[int]:
        """`add_bos` puts BOS first if the model uses one. Without `parse_special`, markers stay plain text."""
        return self._tokenizer.encode(text, add_bos=add_bos, parse_special=parse_special)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Generation:
        """Continue raw text or token ids. Nothing is computed until the result is iterated."""
        return Generation(self._session, self._tokenizer, prompt, max_tokens, sampling or Sampling(), stop, ignore_eos)

    def logits(self, prompt: str | Sequence[int]) -> Floats:
        """float32 [tokens, vocabulary]: row i scores the token that follows token i."""
        tokens = prompt_tokens(self._session.model, self._tokenizer, prompt)
        return np.concatenate(list(self._session.logit_pieces(tokens, 0)))

    @property
    def placement(self) -> dict[str, int]:
        """`hot_neurons`, `cold_neurons`, and `hot_bytes`: all that counts against the budget."""
        choice = self._session.choice
        return neuron_counts(self._session.model, choice.placement) | {"hot_bytes": choice.hot_bytes}

    @property
    def active_share(self) -> float:
        """The share of FFN neurons that were active, over all tokens so far."""
        return self._session.active_share()


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    context: int | None = None,
    batch: int = DEFAULT_BATCH,
    threads: int | None = None,
    cache_type_k: str = "f16",
    cache_type_v: str = "f16",
    dense: bool = False,
    vram_budget: str | float | None = None,
    hot_device: str = "auto",
    plan: str | os.PathLike[str] | None = None,
    gpu_layers: int | None = None,
) -> Model:
    """Load a GGUF or PowerInfer file, a Hugging Face folder or a hub id; with none, the default model.

    The settings mean what the flags of `hybrid run` do. Bad input raises `HybridError`.
    """
    options = Options(context, batch, cache_type_k, cache_type_v, dense=dense)
    budget = None if vram_budget is None else parse_size(vram_budget)
    request = Request(hot_device, budget, None if plan is None else Path(plan), gpu_layers)
    file = open_model_file(locate(model))
    return Model(describe(file, options), load_tokenizer(file), request, threads)
