"""Frequencies, sizes and a budget in; the placement with the least predicted time per token out."""

from solver.cost import planned_bytes, predicted_seconds
from solver.problem import Block, Hardware, Layer, Placement, Problem, Solution, SolverError
from solver.search import solve

__all__ = [
    "Block",
    "Hardware",
    "Layer",
    "Placement",
    "Problem",
    "Solution",
    "SolverError",
    "planned_bytes",
    "predicted_seconds",
    "solve",
]
