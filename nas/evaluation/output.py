"""The output directory of `nas evaluate`: a shareable page and results, with real names under `private/`."""

import json
from contextlib import suppress
from pathlib import Path

import pandas as pd

from nas.files import (
    PRIVATE_DIRECTORY,
    check_output_directory,
    check_replaceable,
    compute_digest,
    write_atomic,
    write_private,
)
from nas.messages import Message
from nas.report.evaluation_summary import get_study_noun
from nas.report.pages import render_evaluation_page
from nas.report.privacy import create_pseudonyms
from nas.scoring.evaluation_results import LABEL_REVIEW_FILE, PAGE_FILE, RESULTS_FILE, EvaluationReport
from nas.tables import serialise_csv

REVIEW_PATH = f"{PRIVATE_DIRECTORY}/{LABEL_REVIEW_FILE}"
PRIVATE_RESULTS_PATH = f"{PRIVATE_DIRECTORY}/{RESULTS_FILE}"


def check_evaluation_directory(directory: Path) -> None:
    """Raise `UserError` if writing an evaluation to `directory` would overwrite a file of the user's.

    If it has a readable `RESULTS_FILE`, the label review must be absent or match the digest stored there. Otherwise
    none of the output files may exist. Other files, such as the models, may share the directory.
    """
    if not directory.is_dir():
        check_output_directory(directory)
    digests: dict[str, list[str]] = {name: [] for name in (REVIEW_PATH, PRIVATE_RESULTS_PATH, RESULTS_FILE, PAGE_FILE)}
    with suppress(OSError, ValueError, LookupError, TypeError):
        digests = {REVIEW_PATH: [json.loads((directory / RESULTS_FILE).read_bytes())["review_digest"]]}
    check_replaceable(directory, digests)


def write_evaluation(
    report: EvaluationReport, label_errors: pd.DataFrame, directory: Path, *, show_names: bool
) -> EvaluationReport:
    """Write the page, the results and the label review to `directory`, and return `report` with the review's digest.

    Args:
        report: The results, with real names.
        label_errors: The suspected label errors.
        directory: The output directory.
        show_names: Whether the files outside `private/` have real names instead of pseudonyms.

    Raises:
        UserError: A file of the user's would be overwritten.
    """
    check_evaluation_directory(directory)  # someone may have saved their review during the evaluation
    directory.mkdir(parents=True, exist_ok=True)
    review = serialise_csv(label_errors).encode()
    report = report.model_copy(update={"review_digest": compute_digest(review)})
    shareable = report if show_names else _anonymize_report(report, directory)
    page = render_evaluation_page(report, directory, names=show_names)
    write_private(directory / REVIEW_PATH, review)
    write_atomic(directory / RESULTS_FILE, shareable.model_dump_json())
    write_private(directory / PRIVATE_RESULTS_PATH, report.model_dump_json())
    write_atomic(directory / PAGE_FILE, page)
    return report


def _anonymize_report(report: EvaluationReport, directory: Path) -> EvaluationReport:
    """Return `report` without paths or private details, and with the pseudonyms that the page in `directory` uses."""
    studies = {result.study for model in report.models for result in model.studies}
    studies |= {error.study for model in report.models for error in model.misclassifications}
    pseudonyms = create_pseudonyms(studies, directory, get_study_noun(report).singular)
    models = []
    for model in report.models:
        changes: dict[str, object] = {
            "studies": tuple(result.model_copy(update={"study": pseudonyms[result.study]}) for result in model.studies),
            "misclassifications": tuple(
                error.model_copy(update={"study": pseudonyms[error.study], "path": ""})
                for error in model.misclassifications
            ),
            "devices": {f"system {number}": score for number, score in enumerate(model.devices.values(), 1)},
        }
        if battery := model.battery:
            battery = battery.model_copy(update={"warnings": tuple(map(Message.drop_details, battery.warnings))})
            changes["evaluation"] = model.evaluation.model_copy(update={"battery": battery})
        models.append(model.model_copy(update=changes))
    warnings = tuple(map(Message.drop_details, report.warnings))
    exclusions = tuple(map(Message.drop_details, report.exclusions))
    return report.model_copy(update={"models": models, "warnings": warnings, "exclusions": exclusions})
