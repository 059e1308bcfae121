"""A run's held-out labels and logits, from which a new operating point can be scored without reading the frames."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nas.errors import UserError
from nas.files import write_atomic
from nas.run.private_names import hide_names, restore_names
from nas.run.records import Candidate, CostedNetwork, Digests, compute_operating_digest
from nas.scoring.labels import Labels
from nas.scoring.predictions import Outputs
from nas.scoring.scorer import Scorer, evaluate_requirements

_SPLITS = ("validation", "test")
# The stored key of each field of `Labels`, where it is not the field's name.
_LABEL_KEYS = {"study_names": "names", "targets": "truth", "pseudo_studies": "stand_ins"}
# The keys that are stored as tensors. The others are stored as JSON.
_ARRAY_FIELDS = ("study", "weight", "duration_s")
_ARRAY_MAPPING_FIELDS = ("truth", "findings")


@dataclass(frozen=True)
class HeldOutLabels:
    """The labels of the `validation` and `test` frames, with the `fingerprint` of the data."""

    validation: Labels
    test: Labels
    fingerprint: str

    def write_file(self, path: Path) -> None:
        """Write the labels to the safetensors file `path` in a run, and real names to that run's `private/`."""
        groups = {}
        metadata: dict[str, Any] = {"frames": self.fingerprint}
        for split, labels in zip(_SPLITS, (self.validation, self.test), strict=True):
            values = {_LABEL_KEYS.get(field.name, field.name): getattr(labels, field.name) for field in fields(Labels)}
            groups[split] = {name: array for name in _ARRAY_FIELDS if (array := values.pop(name)) is not None}
            groups |= {f"{split}.{name}": values.pop(name) for name in _ARRAY_MAPPING_FIELDS}
            metadata[split] = {name: list(items) for name, items in values.items()}
        hide_names(metadata, path.parent)
        write_atomic(path, _serialise_array_groups(groups, metadata))

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Return the labels stored at `path` in a run. Without its `private/`, studies and devices have placeholders.

        Raises:
            UserError: The file is missing or damaged.
        """
        groups, metadata = _read_array_groups(path)
        restore_names(metadata, path.parent)

        def build_labels(split: str) -> Labels:
            """Return the `Labels` of `split`, `validation` or `test`, from the file's arrays and JSON metadata."""
            values: dict[str, Any] = {name: tuple(items) for name, items in metadata[split].items()}
            values |= {name: groups[f"{split}.{name}"] for name in _ARRAY_MAPPING_FIELDS}
            field_names = {key: name for name, key in _LABEL_KEYS.items()}
            return Labels(**{field_names.get(key, key): value for key, value in values.items()}, **groups[split])

        return cls(build_labels("validation"), build_labels("test"), metadata["frames"])


@dataclass(frozen=True)
class Logits:
    """One candidate's logits on the held-out frames.

    Each set of logits is by task name, with arrays of shape (frames, classes) in the order of the split's labels.

    Attributes:
        weights_digest: The digest of the weights that produced them.
        fingerprint: The data's fingerprint.
        validation: The deployed network's out-of-fold logits.
        test: Its logits on the test frames, if it was tested.
        test_float: The float network's logits on the test frames, if it was tested.
        test_int8_onnx: Those of its QDQ form.
    """

    weights_digest: str
    fingerprint: str
    validation: Outputs
    test: Outputs | None = None
    test_float: Outputs | None = None
    test_int8_onnx: Outputs | None = None

    def write_file(self, path: Path) -> None:
        """Write the logits to the safetensors file `path`."""
        groups = {name: outputs for name, outputs in vars(self).items() if isinstance(outputs, Mapping)}
        write_atomic(
            path, _serialise_array_groups(groups, {"weights": self.weights_digest, "frames": self.fingerprint})
        )

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Return the logits stored at `path`. Raise `UserError` if the file is missing or damaged."""
        groups, metadata = _read_array_groups(path)
        return cls(metadata["weights"], metadata["frames"], **groups)

    def score_network(self, network: CostedNetwork, scorer: Scorer, labels: HeldOutLabels) -> Candidate:
        """Return `network` as a candidate: `scorer` fits its operating point on validation `labels`, and scores it.

        The candidate holds its validation metrics, the digests of their inputs, its requirements and, if there are test
        logits, its test metrics.
        """
        operating_point, validation = scorer.fit(labels.validation, self.validation, network.cost)
        digests = Digests(
            weights=self.weights_digest, operating=compute_operating_digest(operating_point), frames=self.fingerprint
        )
        network_fields = {name: getattr(network, name) for name in CostedNetwork.model_fields}
        candidate = Candidate(**network_fields, operating=operating_point, validation=validation, digests=digests)
        return self.add_test_metrics(candidate, scorer, labels)

    def add_test_metrics(self, candidate: Candidate, scorer: Scorer, labels: HeldOutLabels) -> Candidate:
        """Return `candidate` with its requirements and, if there are test logits, its metrics on the test `labels`."""
        test = None
        if self.test:
            test = scorer.evaluate(labels.test, self.test, self.test_float, candidate.operating, candidate.cost)
        if test and self.test_int8_onnx:
            onnx_test = scorer.evaluate(labels.test, self.test_int8_onnx, None, candidate.operating)
            test = test.model_copy(update={"int8_onnx_score": onnx_test.score})
        changes = {"test": test, "requirements": evaluate_requirements(scorer, candidate.validation, test)}
        return candidate.model_copy(update=changes)


def _serialise_array_groups(groups: Mapping[str, Outputs], metadata: dict[str, Any]) -> bytes:
    """Return `groups` of named arrays as the content of a safetensors file, under the keys `group/name`.

    The order of the names, and `metadata`, are stored as JSON under the metadata key `nas`.
    """
    tensors: dict[str, np.ndarray] = {}
    for group, arrays in groups.items():
        tensors |= {f"{group}/{name}": np.ascontiguousarray(array) for name, array in arrays.items()}
    names_by_group = {group: list(arrays) for group, arrays in groups.items()}  # safetensors does not keep the order
    return save(tensors, {"nas": json.dumps([names_by_group, metadata])})


def _read_array_groups(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays by group and name, in stored order, and the metadata of the safetensors file `path`.

    Raise `UserError` if the file is missing or is not valid safetensors.
    """
    try:
        with safe_open(path, "numpy") as file:
            names_by_group, metadata = json.loads(file.metadata()["nas"])
            groups = {}
            for group, names in names_by_group.items():
                groups[group] = {name: file.get_tensor(f"{group}/{name}") for name in names}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot read it; repeat the run's command, which scores it again") from error
    return groups, metadata
