"""How the recommended network of the search on WCEBleedGen scores under changes of light, blur, noise and JPEG."""

import tempfile
from pathlib import Path

from benchmarks.search import run_search
from benchmarks.support.harness import get_manifest, print_table
from nas.evaluation.evaluate import evaluate
from nas.export.folder import export


def evaluate_robustness():
    run, _ = run_search("wcebleedgen", 0)
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        export(run.path, out=model_directory)
        report = evaluate(
            model_directory, [get_manifest("wcebleedgen")], out=Path(directory, "evaluation"), robustness=True
        )
    print_table(result.model_dump(include={"kind", "amount", "score"}) for result in report.models[0].robustness)


PARTS = {"wcebleedgen": evaluate_robustness}
