"""Small run directories with random networks and real scoring."""

from nas.cost.budget import Budget
from nas.files import write_atomic
from nas.model.storage import module_to_safetensors
from nas.run.folder import Run
from nas.run.records import Candidate, DataSummary, Front, SplitSummary
from nas.scoring.objective import Objective
from nas.scoring.scorer import Scorer
from nas.space.architecture import Architecture, Block, Head
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from tests.helpers.networks import build_calibrated_network
from tests.helpers.synthetic_studies import generate_labels, generate_logits, to_int8

MINIMAL_ARCHITECTURE = Architecture(
    backbone="small",
    resolution=32,
    stem_width=8,
    stem_activation="relu",
    blocks=[Block(stage=1, kernel=3, width=8, stride=2, activation="relu")],
    last_width=16,
    last_activation="relu",
    head=Head(),
)
EVERY_OP_ARCHITECTURE = MINIMAL_ARCHITECTURE.model_copy(
    update={
        "blocks": (
            *MINIMAL_ARCHITECTURE.blocks,
            Block(stage=2, kernel=5, expanded=24, width=8, se=True, activation="hswish", residual=True),
        ),
        "head": Head(kind="fusion", width=16),
    }
)


def make_run(path, *, tasks=PAPER_TASKS, simulated=True, sensor_size=(80, 60)):
    """Write a run whose front has `t000` (minimal, cheapest) and `t001` (every operator, best)."""
    run = Run(path)
    budget = Budget(max_params="1M", capsule=str(path / "capsule.yaml"))
    scorer = Scorer(Objective(tasks), ordered=True)
    train, validation, test = (generate_labels(seed, studies=8) for seed in range(3))
    candidates = []
    for number, architecture in enumerate((MINIMAL_ARCHITECTURE, EVERY_OP_ARCHITECTURE)):
        graph = lower(architecture, tasks)
        candidate_id = f"t00{number}"
        write_atomic(run.weights(candidate_id), module_to_safetensors(build_calibrated_network(graph, number)))
        cost = budget.estimate_deployed_cost(graph, tasks)
        validation_logits, test_logits = (
            generate_logits(labels, 0, tasks=tasks, skill=1 + 3 * number) for labels in (validation, test)
        )
        operating, fitted = scorer.fit(validation, to_int8(validation_logits), cost)
        tested = scorer.evaluate(test, to_int8(test_logits), test_logits, operating, cost)
        candidates.append(
            Candidate(
                id=candidate_id,
                architecture=architecture,
                cost=cost,
                operating=operating,
                validation=fitted,
                test=tested,
            )
        )
    counts = {task.name: dict.fromkeys(task.classes, 1200) for task in tasks}
    splits = {name: SplitSummary(frames=2400, studies=8, tasks=counts) for name in ("train", "val", "test")}
    front = Front(
        simulated=simulated,
        budget=budget,
        tasks=tasks,
        data=DataSummary(sources=("manifest.csv",), ordered=True, sensor_size=sensor_size, splits=splits),
        front=candidates,
        baselines=scorer.evaluate_baselines(train, validation, test),
    )
    run.write_front(front)
    return run
