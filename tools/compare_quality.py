"""Measure what quantised weights and KV caches lose, beside llama.cpp on the same files, or against transformers.

    python tools/compare_quality.py weights smol-F16.gguf Q8_0 Q4_K_M -f wiki.txt --llama-cpp BIN --work DIR
    python tools/compare_quality.py cache smol-F16.gguf q8_0 q4_0 -f wiki.txt --llama-cpp BIN --work DIR
    python tools/compare_quality.py transformers smol-F16.gguf HuggingFaceTB/SmolLM2-135M-Instruct -f wiki.txt

Each runtime is compared with itself on the 16-bit file, by the method of llama-perplexity. llama.cpp's results stay
in the work folder and are not measured twice. Missing files are made beside the 16-bit one by llama-quantize.
"""

import argparse
import math
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hybrid
from hybrid.kernels.arithmetic import CACHE_TYPES
from hybrid.kernels.interface import Floats
from hybrid.text.files import read_text

_NOT_IN_LLAMA_CPP = ("q6_0",)


def text_chunks(model: hybrid.Model, text: str, context: int, count: int) -> list[list[int]]:
    tokens, start = model.tokenize(text[: 16 * context * count], parse_special=False), model.tokenize("")
    if len(tokens) < context * count:
        raise SystemExit(f"The text has {len(tokens)} tokens, too few for {count} chunks of {context}.")
    return [start + tokens[n * context + len(start) : (n + 1) * context] for n in range(count)]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def scored(model: hybrid.Model, chunks: list[list[int]]) -> Iterator[Floats]:
    """For each chunk, the log-probabilities in its second half."""
    return (log_softmax(model.logits(chunk[:-1])[len(chunk) // 2 :]) for chunk in chunks)


def statistics(chunks: list[list[int]], base: list[Floats], found: Iterable[Floats]) -> tuple[float, float]:
    """Perplexity, and the mean KL divergence from `base`."""
    losses, divergences = [], []
    for chunk, p, q in zip(chunks, base, found, strict=True):
        losses.append(-q[np.arange(len(q)), chunk[-len(q) :]].mean())
        divergences.append((np.exp(p) * (p - q)).sum(axis=-1).mean())
    return math.exp(np.mean(losses)), float(np.mean(divergences))


class LlamaCpp:
    def __init__(self, settings: argparse.Namespace) -> None:
        self._settings = settings
        self._stem = settings.work / f"{settings.model.stem}-{settings.file.stem}-{settings.context}x{settings.chunks}"
        settings.work.mkdir(parents=True, exist_ok=True)

    def quantised(self, kind: str) -> Path:
        base = self._settings.model
        path = base.with_name(f"{base.stem.removesuffix('-F16')}-{kind}.gguf")
        if not path.exists():
            self._run("llama-quantize", base, partial := path.with_suffix(".part"), kind, self._settings.threads)
            partial.rename(path)
        return path

    def base_perplexity(self) -> float:
        return self._figure(self._perplexity("base", self._settings.model), r"Final estimate: PPL =")

    def statistics(self, name: str, path: Path, *flags: str) -> tuple[float, float]:
        report = self._perplexity(name, path, "--kl-divergence", *flags)
        return self._figure(report, r"Mean PPL\(Q\) +:"), self._figure(report, r"Mean +KLD:")

    def _perplexity(self, name: str, path: Path, *flags: str) -> str:
        s, kept = self._settings, Path(f"{self._stem}-{name}.txt")
        if not kept.exists():
            sizes = ("-c", s.context, "-b", s.context, "--chunks", s.chunks, "-t", s.threads, "--no-warmup")
            files = ("-m", path, "-f", s.file, "--kl-divergence-base", f"{self._stem}.logits")
            kept.write_text(self._run("llama-perplexity", *files, *sizes, *flags))
        return kept.read_text()

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(self._settings.llama_cpp / program), *map(str, arguments)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}")
        return done.stdout

    @staticmethod
    def _figure(report: str, label: str) -> float:
        return float(re.findall(label + r" *(\S+)", report)[-1])


def beside_llama_cpp(settings: argparse.Namespace) -> None:
    def load(path: Path, **types: Any) -> hybrid.Model:
        return hybrid.load(path, context=settings.context, threads=settings.threads, **types)

    peer, model = LlamaCpp(settings), load(settings.model)
    chunks = text_chunks(model, read_text(settings.file), settings.context, settings.chunks)
    base = list(scored(model, chunks))
    del model
    print("| Type | Perplexity | llama.cpp's | Difference | KL | llama.cpp's | Ratio |\n" + "|---" * 7 + "|")
    _print_row("16-bit", statistics(chunks, base, base), (peer.base_perplexity(), math.nan))
    for kind in settings.names:
        if settings.what == "weights":
            path = peer.quantised(kind)
            theirs, model = peer.statistics(kind, path), load(path)
        elif kind in CACHE_TYPES:
            model, theirs = load(settings.model, cache_type_k=kind, cache_type_v=kind), (math.nan, math.nan)
            if kind not in _NOT_IN_LLAMA_CPP:
                theirs = peer.statistics(f"cache-{kind}", settings.model, "-ctk", kind, "-ctv", kind, "-fa", "on")
        else:
            raise SystemExit(f"{kind} is not a cache type.")
        _print_row(kind, statistics(chunks, base, scored(model, chunks)), theirs)
        del model


def _print_row(name: str, ours: tuple[float, float], theirs: tuple[float, float]) -> None:
    perplexities = f"{ours[0]:.3f} | {theirs[0]:.3f} | {ours[0] / theirs[0] - 1:+.2%}"
    print(f"| {name} | {perplexities} | {ours[1]:.6f} | {theirs[1]:.6f} | {ours[1] / theirs[1]:.2f} |", flush=True)


def against_transformers(settings: argparse.Namespace) -> None:
    """The last 255 predictions of each chunk are scored."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(settings.threads)
    model = hybrid.load(settings.model, context=settings.context, threads=settings.threads)
    chunks = text_chunks(model, read_text(settings.file), settings.context, settings.chunks)
    count = min(settings.context // 2 - 1, 255)
    reference = AutoModelForCausalLM.from_pretrained(settings.names[0], dtype=torch.float32)
    with torch.no_grad():
        base = [log_softmax(reference(torch.tensor([c[:-1]]), logits_to_keep=count).logits[0].numpy()) for c in chunks]
    perplexity, kl = statistics(chunks, base, (log_softmax(model.logits(chunk[:-1])[-count:]) for chunk in chunks))
    print(f"perplexity {perplexity:.4f}, transformers {statistics(chunks, base, base)[0]:.4f}, mean KL {kl:.2e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("weights", "cache", "transformers"))
    parser.add_argument("model", type=Path, help="a 16-bit GGUF")
    parser.add_argument("names", nargs="+", help="the types to measure, or the Hugging Face model")
    parser.add_argument("-f", "--file", type=Path, required=True, help="the text")
    parser.add_argument("-c", "--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-perplexity and llama-quantize")
    parser.add_argument("--work", type=Path, help="a folder for llama.cpp's logits and results")
    settings = parser.parse_args()
    if settings.what != "transformers" and not (settings.llama_cpp and settings.work):
        parser.error("--llama-cpp and --work are needed")
    try:
        (against_transformers if settings.what == "transformers" else beside_llama_cpp)(settings)
    except hybrid.HybridError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
