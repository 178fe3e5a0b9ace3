"""Decides, once at load, what runs where."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hybrid.engine.devices import why_no_gpu
from hybrid.errors import HybridError
from hybrid.model.description import Description
from hybrid.model.options import check_count
from hybrid.model.transformer import all_cold
from hybrid.offline.plan import Conditions, DraftShare, Plan, derived_plan_path, load_plan, save_plan, stored_plan
from hybrid.offline.profile import profile_path
from hybrid.offline.split import budget_left, layer_placement, planned_bytes, solve_plan
from hybrid.report import log
from hybrid.sizes import MAX_SIZE, format_size
from hybrid.storage import cache_folder
from solver import Placement

HOT_DEVICES = ("auto", "cuda", "cpu")


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    hot_device: str = "auto"
    budget_bytes: int | None = None
    plan: Path | None = None
    gpu_layers: int | None = None  # -1 is all
    cold_neurons: bool = False  # whatever else goes to the hot device
    draft: DraftShare | None = None

    def __post_init__(self) -> None:
        if self.hot_device not in HOT_DEVICES:
            raise HybridError(f"{self.hot_device!r} is not a hot device. Use one of {', '.join(HOT_DEVICES)}.")
        if self.gpu_layers is not None:
            check_count("The number of GPU layers", self.gpu_layers, -1, 1 << 31)
        if self.plan and self.by_layers:
            raise HybridError("A plan and a number of layers are two placements. Give one of them.")

    @property
    def by_layers(self) -> bool:
        return self.gpu_layers is not None


@dataclass(frozen=True)
class Choice:
    placement: Placement
    device: str | None = None  # None if nothing is hot
    budget_bytes: int = 0
    hot_bytes: int = 0


def choose_placement(model: Description, request: Request, threads: int | None) -> Choice:
    stored = load_plan(request.plan, model) if request.plan else None if request.by_layers else stored_plan(model)
    wanted = stored or request.budget_bytes or (request.by_layers and request.gpu_layers != 0)
    device = "cpu" if request.hot_device == "cpu" else "cuda"
    if device == "cuda" and (wanted or request.hot_device == "cuda") and (reason := why_no_gpu()):
        if request.hot_device == "cuda":
            raise HybridError(f"The hot device cannot be cuda: {reason}. Leave --hot-device out to run on the CPU.")
        what = "The plan" if stored else "The placement that was asked for"
        log.warning("%s needs a GPU, but %s. Everything runs on the CPU, with the same results.", what, reason)
        return Choice(all_cold(model))
    if not wanted:
        if request.hot_device != "auto" and request.budget_bytes is None and not request.by_layers:
            log.warning("There is no plan and no VRAM budget, so nothing goes to the hot device.")
        return Choice(all_cold(model))

    if request.by_layers:
        budget = MAX_SIZE if request.budget_bytes is None else request.budget_bytes
        count = len(model.layers) + 1 if request.gpu_layers == -1 else request.gpu_layers or 0
        placement = layer_placement(model, count)
    else:
        budget = (
            stored.conditions.budget_bytes if stored and request.budget_bytes is None else request.budget_bytes or 0
        )
        placement = _plan_for(
            model, Conditions.of(model, budget, device, request.draft), stored, threads
        ).solution.placement
    budget = budget_left(budget, request.draft.nbytes if request.draft else 0, device)
    if request.cold_neurons:
        placement = replace(placement, hot_units=all_cold(model).hot_units)
    size = planned_bytes(model, placement, budget, device)
    if size > budget:
        fix = (
            "Offload fewer layers, or leave the choice to the solver."
            if request.by_layers
            else "Run `hybrid split` again."
        )
        raise HybridError(f"This placement needs {format_size(size)}, and the budget is {format_size(budget)}. {fix}")
    if not size:
        log.warning(
            "A budget of %s holds nothing that is worth moving, so everything runs on the CPU.", format_size(budget)
        )
    return Choice(placement, device if size else None, budget, size)


def _plan_for(model: Description, conditions: Conditions, stored: Plan | None, threads: int | None) -> Plan:
    # A plan for a GPU leaves room for the CUDA context, so it fits on torch's CPU device too.
    if stored and stored.conditions in (conditions, replace(conditions, device="cuda")):
        return stored

    def path() -> Path:
        profile = profile_path(model.file)
        return derived_plan_path(model, conditions, str(profile.stat().st_mtime_ns) if profile.exists() else "")

    with suppress(HybridError):  # one that is missing or damaged is solved again
        return load_plan(path(), model)
    why = "The plan was made for another budget or other settings" if stored else "There is no plan yet"
    log.info("%s, so one is solved for %s.", why, format_size(conditions.budget_bytes))
    plan = solve_plan(model, conditions, threads)
    try:
        cache_folder("plans")
        save_plan(path(), model, plan)
    except HybridError as error:
        log.warning("The plan is not kept. %s", error)
    return plan
