"""Completes the budget that a user wrote with what the data, the capsule and a resumed run determine."""

from collections.abc import Sequence
from typing import Any

from nas.cost.budget import Budget
from nas.cost.target import Target, load_target
from nas.settings import get_built_in_path, list_built_in_names
from nas.task import Task
from nas.temporal.capsule import Capsule
from nas.temporal.limits import with_capsule_limits

_COMPUTED_KEYS = ("frame_period_ms", "battery_energy_uj", "has_latency_margin")
# The keys of a built-in target that a release may revise without making it another board.
_REVISABLE_TARGET_KEYS: dict[str, Any] = {"clock_mhz": True, "rounding": True, "evidence": True, "npu": {"factor"}}


def resolve_budget(
    budget: Budget,
    stored: Budget | None,
    *,
    frame_size: tuple[int, int] | None,
    capsule: Capsule,
    tasks: Sequence[Task],
) -> Budget:
    """Return the budget that a run costs and checks its networks with.

    A new run counts the resize from the data's frames, and gets the capsule's limits. A resumed run keeps the values
    that it stored, so that all of its networks are costed alike, even if an earlier release began it.

    Args:
        budget: The user's budget.
        stored: The budget of the run that is resumed, or None for a new run.
        frame_size: The most common (width, height) of the data's frames.
        capsule: The capsule model.
        tasks: The run's tasks.

    Raises:
        UserError: No network can satisfy the capsule's limits.
    """
    if stored is None:
        budget = budget.with_frame_size(budget.frame_size or frame_size)
        budget = budget.model_copy(update={"has_latency_margin": True})
        return with_capsule_limits(budget, capsule, tasks=tasks)
    changes = {key: getattr(stored, key) for key in _COMPUTED_KEYS}
    changes["frame_size"] = budget.frame_size or stored.frame_size
    changes["fit"] = stored.fit if budget.fit == "auto" else budget.fit
    changes["as_displayed"] = budget.as_displayed and stored.as_displayed
    if _is_built_in_revision(budget.target, stored.target):
        changes["target"] = stored.target
    return budget.model_copy(update=changes)


def _is_built_in_revision(target: Target, stored: Target) -> bool:
    """Return whether `target` is an unedited built-in target, and differs from `stored` only in its revisable keys."""
    if target.name not in list_built_in_names("target"):
        return False
    if target != load_target(get_built_in_path("target", target.name)):
        return False
    return target.model_dump(exclude=_REVISABLE_TARGET_KEYS) == stored.model_dump(exclude=_REVISABLE_TARGET_KEYS)
