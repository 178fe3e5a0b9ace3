"""What a placement stores and how long a token takes with it: the definition that the ILP minimises."""

from itertools import pairwise

import numpy as np

from solver.problem import Block, Hardware, Placement, Problem, SolverError


def planned_bytes(problem: Problem, placement: Placement) -> int:
    """Bytes on the GPU, with the reserve if anything is there."""
    _check(problem, placement)
    if not (placement.hot_output or any(placement.hot_trunks) or any(map(len, placement.hot_units))):
        return 0
    total = problem.reserve_bytes + (problem.output.stored_bytes if placement.hot_output else 0)
    for layer, hot_trunk, unit_ids in zip(problem.layers, placement.hot_trunks, placement.hot_units, strict=True):
        total += (layer.trunk.stored_bytes if hot_trunk else 0) + len(unit_ids) * layer.unit_bytes
    return total


def predicted_seconds(problem: Problem, placement: Placement) -> float:
    """Seconds to decode one token."""
    _check(problem, placement)
    hardware = problem.hardware
    # The stream starts with the embeddings on the CPU, and the logits return there.
    route = [False, *placement.hot_trunks, placement.hot_output, False]
    transfers = sum(bool(here) != bool(there) for here, there in pairwise(route))
    seconds = block_seconds(problem.output, placement.hot_output, hardware)
    for layer, hot_trunk, unit_ids in zip(problem.layers, placement.hot_trunks, placement.hot_units, strict=True):
        reads = layer.unit_read_bytes
        hot = np.zeros(len(reads), dtype=bool)
        hot[np.asarray(unit_ids, dtype=np.int64)] = True
        seconds += block_seconds(layer.trunk, hot_trunk, hardware)
        seconds += ffn_seconds(float(reads[hot].sum()), float(reads[~hot].sum()), hardware)
        if (hot != hot_trunk).any():
            transfers += 2
    return seconds + transfers * hardware.transfer_seconds


def block_seconds(block: Block, hot: bool, hardware: Hardware) -> float:
    return float(block.read_bytes) / (hardware.gpu_bytes_per_second if hot else hardware.cpu_bytes_per_second)


def ffn_seconds(hot_read_bytes: float, cold_read_bytes: float, hardware: Hardware) -> float:
    """The two devices work at once, so the slower one sets the time."""
    return max(hot_read_bytes / hardware.gpu_bytes_per_second, cold_read_bytes / hardware.cpu_bytes_per_second)


def _check(problem: Problem, placement: Placement) -> None:
    if not len(placement.hot_trunks) == len(placement.hot_units) == len(problem.layers):
        raise SolverError(f"The placement is not for a model of {len(problem.layers)} layers. Solve for this model.")
    for index, (layer, unit_ids) in enumerate(zip(problem.layers, placement.hot_units, strict=True)):
        ids, units = np.asarray(unit_ids), len(layer.unit_read_bytes)
        if ids.size and (
            ids.ndim != 1 or ids.dtype.kind not in "iu" or ids[0] < 0 or ids[-1] >= units or (ids[1:] <= ids[:-1]).any()
        ):
            raise SolverError(f"Layer {index}: hot units must be ascending ids below {units}. Solve for this model.")
