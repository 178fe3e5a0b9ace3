"""From a model to trained files, each checked on unseen text, timed beside the dense model, and split.

Every step is a `hybrid` command, and is printed so that it can be run by hand. See docs/training.md.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hybrid.cli.tables import print_table
from hybrid.storage import atomic_write

PROMPT = "The history of the region begins"


@dataclass
class Point:
    label: str
    path: Path
    on_curve: bool  # the dense file and those trained from it
    kl: float = 0.0
    speeds: list[float] = field(default_factory=list)


def hybrid(*arguments: object) -> dict[str, Any]:
    words = list(map(str, arguments))
    print("$ hybrid", shlex.join(words), file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, "-m", "hybrid", *words, "--json"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)  # it has said why
    return json.loads(done.stdout)


def draw(points: list[Point], path: Path, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), dpi=100, layout="constrained")
    axes = figure.add_subplot()
    for on_curve, style, label in ((True, "o-", "hybrid train"), (False, "s", "other types, dense")):
        if places := sorted((p.kl, statistics.median(p.speeds)) for p in points if p.on_curve == on_curve):
            axes.plot(*zip(*places, strict=True), style, label=label)
    for point in points:
        place = (point.kl, statistics.median(point.speeds))
        axes.annotate(point.label, place, xytext=(0, 7), textcoords="offset points", ha="center", fontsize=8)
    axes.set(title=title, xlabel="Mean KL from F16", ylabel="Decoding, tokens per second")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format="png")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="original weights: a hub id, a folder or an F16 file")
    parser.add_argument("--type", default="Q8_0", help="the type to quantise to (default: Q8_0)")
    parser.add_argument("--max-kl", type=float, nargs="+", default=[0.02], help="one trained file for each budget")
    parser.add_argument("-f", "--file", type=Path, required=True, help="text to train on")
    parser.add_argument("--test", type=Path, required=True, help="other text, to measure on")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the files and curve.png")
    parser.add_argument("--compare", type=Path, nargs="+", default=[], help="other files of the model, to measure too")
    parser.add_argument("--vram-budget", help="also split each trained file for this budget")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk of the test text")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="timed runs of each file")
    parser.add_argument("-t", "--threads", type=int, default=0)
    options = parser.parse_args(arguments)
    for path in (options.file, options.test, *options.compare):
        if not path.is_file():
            parser.error(f"{path}: no such file")
    if options.repetitions < 1:
        parser.error("--repetitions must be 1 or more")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{options.output}: {error.strerror}")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    folder, threads = options.output, ("-t", options.threads)
    base, dense = folder / "F16.gguf", folder / f"{options.type}.gguf"
    hybrid("quantize", options.model, base, "F16")
    if dense != base:
        hybrid("quantize", base, dense, options.type)
    points = [Point(options.type, dense, True)]
    for budget in options.max_kl:
        path = folder / f"{options.type}-kl{budget:g}.gguf"
        hybrid(
            "train", "-m", base, "--type", options.type, "--max-kl", budget, "-f", options.file, "-o", path, *threads
        )
        points.append(Point(f"--max-kl {budget:g}", path, True))
    trained = points[1:]
    points += [Point(path.stem, path, False) for path in options.compare]

    for point in points:
        text = ("-f", options.test, "-c", options.ctx_size, "--chunks", options.chunks)
        point.kl = hybrid("perplexity", "-m", point.path, "--kl-base", base, *text, *threads)["kl"]
    for point in points * options.repetitions:  # in turns, so that a busy moment slows them all alike
        run = hybrid("run", "-m", point.path, "-p", PROMPT, "-n", 48, "--seed", 1, "--ignore-eos", "-ngl", 0, *threads)
        point.speeds.append(run["timings"]["predicted_per_second"])
    for point in trained if options.vram_budget else ():
        hybrid("split", "-m", point.path, "--vram-budget", options.vram_budget, *threads)

    rows = (
        [p.label, f"{p.kl:.4f}", f"{p.kl - points[0].kl:+.4f}", f"{statistics.median(p.speeds):.1f}"] for p in points
    )
    print_table(("file", "KL from F16", f"beyond {options.type}", "tokens per second"), rows)
    draw(points, folder / "curve.png", Path(options.model).name)


if __name__ == "__main__":
    main()
