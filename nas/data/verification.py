"""The result of checking scored patients against a model's split record. It holds only counts, so it may be shared."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

from nas.messages import Message

Reason = Literal[
    "no_record", "external_weights", "inherited", "training_only", "key_missing", "no_match", "no_patient_ids"
]
SPLIT_VERIFIED = "split_verified"  # the codes of `Verification.describe_status`
SPLIT_NOT_VERIFIED = "split_not_verified"

_EXPLANATIONS: dict[Reason, str] = {
    "no_record": "the model has no record of its training patients.",
    "external_weights": "the initial weights were trained outside nas, on patients that it has no record of.",
    "inherited": "the weights derive from a network whose training patients could not be checked. Training from "
    "ImageNet weights clears this status.",
    "training_only": "the model's record omits its validation patients.",
    "key_missing": "the model's patient ids are recorded under a key that is not on this machine. Set NAS_PATIENT_KEY "
    "to the private/patients.key of its run.",
    "no_match": "the data's ids cannot be compared with those of the model's training patients, who may be here under "
    "other ids and with re-encoded images. Add the model's training data to check that.",
    "no_patient_ids": "the data has frames without a patient or study id, so only their images were compared.",
}
_VERIFIED_BY_ID_ONLY = (
    "The held-out patients are verified by id only: their ids have the recorded format, and none is recorded. A "
    "training patient with a new id and re-encoded images would not be detected; add the model's training data to "
    "check that."
)


class Verification(BaseModel):
    """Whether the scored patients are shown to be absent from a model's training and validation data.

    Attributes:
        reason: Why that is not shown, or None if it is.
        recorded_patients: The number of patient ids in the model's split record.
        matched_patients: How many of those the data has.
        recorded_images: The number of distinct images in the record.
        matched_images: How many of those the data has.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    reason: Reason | None = None
    recorded_patients: int = 0
    matched_patients: int = 0
    recorded_images: int = 0
    matched_images: int = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["verified", "not verified"]:
        """The result as text."""
        return "verified" if self.is_verified else "not verified"

    @property
    def is_verified(self) -> bool:
        """Whether the scored patients are shown to be held out."""
        return self.reason is None

    @property
    def is_by_id_only(self) -> bool:
        """Whether it is verified only because the ids are new, with no recorded patient or image in the data."""
        return self.is_verified and self.recorded_patients > 0 and not (self.matched_patients or self.matched_images)

    def describe_status(self, subject: str = "") -> Message:
        """Return the status, its reason and the match counts as a message about the model `subject`."""
        counts = []
        if self.recorded_patients:
            counts.append(f"{self.matched_patients:,} of {self.recorded_patients:,} recorded patient ids")
        if self.recorded_images:
            counts.append(f"{self.matched_images:,} of {self.recorded_images:,} recorded images")
        matches = f" The data matches {' and '.join(counts)}." if counts else ""
        if self.reason is None:
            claim = _VERIFIED_BY_ID_ONLY if self.is_by_id_only else "The held-out patients are verified as unseen."
            return Message(SPLIT_VERIFIED, claim + matches, subject=subject)
        text = f"The held-out patients are not verified as unseen: {_EXPLANATIONS[self.reason]}{matches}"
        return Message(SPLIT_NOT_VERIFIED, text, subject=subject)


NO_RECORD = Verification(reason="no_record")
