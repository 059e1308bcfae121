"""Makes an export's cost that of its firmware, when that takes other frames than the run counted."""

from pathlib import Path

from nas.cost.cost import Cost
from nas.cost.profile import describe_unverified_limits
from nas.messages import Message
from nas.model.storage import load_network
from nas.run.recommendation import with_budget_status
from nas.run.records import Candidate, Front
from nas.space.lowering import lower
from nas.tflite.reader import parse_tflite
from nas.tflite.writer import to_tflite


def apply_frame_size(
    front: Front, candidate: Candidate, frame_size: tuple[int, int] | None, weights_path: Path
) -> tuple[Front, Candidate]:
    """Return copies of `front` and `candidate` whose budget and cost have the resize from `frame_size`.

    The arguments themselves are returned if `frame_size` is None, or does not change the run's camera. For an NPU,
    Vela compiles the weights at `weights_path`.

    Raises:
        UserError: The budget's `roi` does not fit `frame_size`, or the weights are unreadable.
    """
    budget = front.budget.with_frame_size(frame_size)
    if budget == front.budget or not candidate.architecture:
        return front, candidate
    graph = lower(candidate.architecture, front.tasks)
    file = None
    if budget.target.npu:
        file = parse_tflite(to_tflite(load_network(weights_path, graph).to_quantised_model()))
    cost = budget.estimate_deployed_cost(graph, front.tasks, file=file)
    candidate = with_budget_status(candidate.model_copy(update={"cost": cost}), budget)
    return front.model_copy(update={"budget": budget}), candidate


def describe_cost_gaps(front: Front, candidate: Candidate) -> list[Message]:
    """Return warnings on the unverified limits of `candidate`, and on a resize that the run `front` did not count."""
    budget = front.budget
    if not isinstance(candidate.cost, Cost):
        return []
    warnings = describe_unverified_limits(candidate.cost, budget)
    if budget.resize == "firmware" and not (budget.sensor or budget.frame_size):
        text = "The run did not count the resize, so these costs omit it. Export with --sensor WxH to include it."
        warnings.append(Message("resize_not_included", text))
    return warnings
