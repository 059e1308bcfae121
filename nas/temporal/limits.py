"""The hard limits that a capsule sets on one inference: its frame period, and the energy that its battery leaves."""

from collections.abc import Sequence

from nas.cost.budget import Budget
from nas.errors import UserError
from nas.task import ORDERED, Task, find_task
from nas.temporal.capsule import Capsule, load_capsule


def with_capsule_limits(
    budget: Budget, capsule: Capsule | None = None, *, tasks: Sequence[Task] | None = None
) -> Budget:
    """Return `budget` with its `frame_period_ms` and `battery_energy_uj` computed from the capsule.

    The energy limit is a necessary condition: above it, no allowed policy lasts `budget.min_battery_hours`.

    Args:
        budget: The budget.
        capsule: The capsule model. The default is the one that `budget` names.
        tasks: The network's tasks. None assumes an organ task, which allows the most saving.

    Raises:
        UserError: The capsule is invalid, or no network can satisfy its limits.
    """
    capsule = capsule or load_capsule(budget.capsule)
    if budget.reserved_ms >= capsule.frame_period_ms:
        raise UserError(
            f"reserved_ms: {budget.reserved_ms:g} must be below the capsule's frame period of "
            f"{capsule.frame_period_ms:g} ms; lower it, or raise the capsule's seconds_per_frame"
        )
    energy_uj = None
    if budget.min_battery_hours:
        has_zones = tasks is None or bool(find_task(tasks, ORDERED))
        energy_uj = capsule.compute_max_inference_uj(budget.min_battery_hours, has_zones=has_zones)
        if energy_uj <= 0:
            max_hours = capsule.compute_max_battery_hours(0, has_zones=has_zones)
            raise UserError(
                f"min_battery_hours is {budget.min_battery_hours:g}, and the capsule lasts at most {max_hours:.1f} "
                "hours with a network that takes no energy; lower it, or change the capsule's battery_j or policy"
            )
    return budget.model_copy(update={"frame_period_ms": capsule.frame_period_ms, "battery_energy_uj": energy_uj})
