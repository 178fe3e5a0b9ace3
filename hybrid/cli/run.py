"""`hybrid run`."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hybrid.cli.options import AsJson, ModelFlags, PlacementFlags, only_one, piped_text, print_json
from hybrid.cli.sampling import SamplingFlags
from hybrid.errors import HybridError
from hybrid.report import log
from hybrid.sizes import format_size

if TYPE_CHECKING:
    from hybrid.api import Model

DEFAULT_PROMPT = "Here is a short explanation of why the sky is blue."
DEFAULT_PROMPT_TOKENS = 128


@dataclass(frozen=True)
class PromptFlags:
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text to continue. A pipe works too.")] = None
    file: Annotated[Path | None, Option("-f", "--file", help="A file that holds the prompt.", readable=False)] = None
    prompt_ids: Annotated[str | None, Option(help="The prompt as token ids: 1,2,3.")] = None
    escape: Annotated[
        bool | None,
        Option("-e/ ", "--escape/--no-escape", help=r"Read \n, \t and the like. By default, in -p and -r alone."),
    ] = None

    def unescaped(self, text: str, typed: bool = True) -> str:
        from hybrid.text.files import unescape

        return unescape(text) if (typed if self.escape is None else self.escape) else text

    def read(self) -> str | list[int] | None:
        from hybrid.text.files import read_text

        only_one(prompt=self.prompt, file=self.file, prompt_ids=self.prompt_ids)
        if self.prompt_ids is not None:
            if not re.fullmatch(r"\s*\d{1,10}(\s*[,\s]\s*\d{1,10})*\s*", self.prompt_ids, re.ASCII):
                raise HybridError(
                    f"--prompt-ids {self.prompt_ids!r:.60} should be token ids with commas between, like 1,2,3."
                )
            return [int(token) for token in self.prompt_ids.replace(",", " ").split()]
        if self.prompt is not None:
            return self.unescaped(self.prompt)
        text = piped_text() if self.file is None else read_text(self.file)
        # As in llama.cpp, the newline that editors and `echo` end with is no part of the prompt.
        return None if text is None else self.unescaped(text.removesuffix("\n"), typed=False)


def run(
    source: PromptFlags,
    model_flags: ModelFlags,
    placement: PlacementFlags,
    sampler: SamplingFlags,
    limit: Annotated[
        int | None,
        Option(
            "-n", "--n-predict", "--predict", help="Tokens to generate; -1 goes on until the text or the context ends."
        ),
    ] = None,
    stop: Annotated[
        list[str] | None, Option("-r", "--reverse-prompt", help="Stop before this text. May be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never draw a token that ends the text.")] = False,
    display_prompt: Annotated[bool, Option(help="Print the prompt before its continuation.")] = True,
    logits_out: Annotated[
        Path | None, Option(help="Save the logits as float32 [generated tokens, vocabulary], in .npy.", readable=False)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Continue a text."""
    started = time.perf_counter()
    request, sampling, prompt = placement.request(), sampler.sampling(), source.read()
    if limit is not None and limit < -2:
        raise HybridError(f"-n must be a number of tokens, or -1 for no limit, but it is {limit}.")
    if prompt is None:
        prompt, limit = DEFAULT_PROMPT, DEFAULT_PROMPT_TOKENS if limit is None else limit
    max_tokens = None if limit is None or limit < 0 else limit

    from hybrid.cli.logits_file import record_logits
    from hybrid.engine.session import prompt_tokens
    from hybrid.kernels.cpu.compiler import Kernel
    from hybrid.text.tokenizer import load_tokenizer

    description = model_flags.describe()
    tokenizer = load_tokenizer(description.file)
    ids = prompt_tokens(description, tokenizer, prompt, spare=0 if max_tokens == 0 else 1)  # before the long load
    with record_logits(logits_out, description.vocabulary, hashed=as_json) as record:
        model = model_flags.load(description, tokenizer, request)
        load_seconds = time.perf_counter() - started - Kernel.compile_seconds
        stops = [source.unescaped(text) for text in stop or ()]
        generation = model.generate(ids, max_tokens=max_tokens, sampling=sampling, stop=stops, ignore_eos=ignore_eos)
        _announce(model, generation.seed)
        unprinted = (prompt if isinstance(prompt, str) else model.detokenize(ids)) if display_prompt else ""
        try:
            for token in generation:
                record.add(token.logits)
                if not as_json:
                    print(unprinted + token.text, end="", flush=True)
                    unprinted = ""
        finally:
            if not as_json and (generation.tokens or generation.finish_reason):
                print(unprinted, flush=True)

    if generation.finish_reason == "length" and len(generation.tokens) != max_tokens:
        log.warning("The context of %d tokens is full. Raise it with -c for a longer text.", model.context)
    totals = {"load": load_seconds, "compile": Kernel.compile_seconds, "total": time.perf_counter() - started}
    timings = generation.timings | {f"{name}_ms": 1000 * seconds for name, seconds in totals.items()}
    _log_timings(timings)
    if as_json:
        print_json(
            {
                "text": generation.text,
                "tokens": generation.tokens,
                "prompt_tokens": generation.prompt_tokens,
                "finish_reason": generation.finish_reason,
                "seed": generation.seed,
                "logits_sha256": record.sha256,
                "isa": model.isa,
                "threads": model.threads,
                "active_share": model.active_share,
                "placement": model.placement,
                "timings": timings,
            }
        )


def _announce(model: "Model", seed: int) -> None:
    hot, cold, size = model.placement.values()
    where = (
        f"{hot:,} hot and {cold:,} cold neurons, {format_size(size)} on the hot device" if size else "all on the CPU"
    )
    log.info(
        "%s: %s; %s, %d threads; context %d; seed %d",
        model.path.name,
        where,
        model.isa,
        model.threads,
        model.context,
        seed,
    )


def _log_timings(timings: dict[str, float]) -> None:
    for phase in ("load", "compile", "prompt", "predicted", "sample", "total"):
        line = f"{phase:>9} {timings[f'{phase}_ms']:10.1f} ms"
        if rate := timings.get(f"{phase}_per_second"):
            line += f"  {timings[f'{phase}_n']:6} tokens  {rate:8.2f} tokens/s"
        log.info("%s", line)
