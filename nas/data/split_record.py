"""The record of a run's split, which stays with its weights and by which later data is matched to that split."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors.numpy import load, save

from nas.data.digests import convert_to_rgb_digests, get_pixel_digests, read_pixel_digests
from nas.data.frames import TEST, TRAIN, UNASSIGNED, UNLABELLED_STUDY, VAL, Frames, get_split_codes
from nas.data.patient_keys import compute_id_digests, compute_key_id, find_keys, load_or_create_key
from nas.data.verification import Reason, Verification
from nas.errors import UserError

GENERIC_IMAGE_PATIENTS = 3  # an image that this many patients have is a blank or title frame, and identifies none
# Without ids, a new patient is shown to be new only if this fraction of the seen images is found under other patients.
_MIN_MATCHED_IMAGE_FRACTION = 0.99
# The kinds of recorded id. Sites often number their studies from 1, so a study id identifies a patient only between
# data that has patient ids and data that has none. In the latter, it also counts as the patient id.
# `_ID_FORMAT` is a patient id without its numbers. A new id in a recorded format is a new patient, whereas one in
# another format may be a new pseudonym of a recorded patient.
_PATIENT, _STUDY_WITH_PATIENT, _STUDY_WITHOUT_PATIENT, _ID_FORMAT = range(4)
_MAX_SERIAL_DIGITS = 3  # a longer number, such as a hospital number, has the same length in all ids of one format
_ID_DTYPES: dict[str, type] = {"key": np.uint64, "digest": np.uint64, "kind": np.int8, "split": np.int8}


def _create_empty_ids() -> pd.DataFrame:
    return pd.DataFrame({name: np.zeros(0, dtype) for name, dtype in _ID_DTYPES.items()})


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """The split that a run used, stored as image digests and keyed digests of ids, so that it names no patient.

    An image or id that has been in several splits is recorded under the earliest, in the order train, val, test.

    Attributes:
        digests: The images' pixel digests, ascending.
        splits: The split code of each image.
        ids: A row for each id or id format: its `digest`, the identifier of its `key`, its `kind` and its `split`.
        is_complete: False if the weights may also have been trained on patients that the record lacks.
        has_rgb_digests: Whether some `digests` are from a release that digested video frames as RGB.
        keys: Those keys of `ids` that are available. They are never stored with the record.
    """

    digests: np.ndarray
    splits: np.ndarray
    ids: pd.DataFrame = field(default_factory=_create_empty_ids)
    is_complete: bool = True
    has_rgb_digests: bool = False
    keys: tuple[bytes, ...] = field(default=(), repr=False)

    @classmethod
    def from_digests(cls, digests: np.ndarray, splits: np.ndarray | int = TRAIN) -> Self:
        """Return the record of the images with these `digests` and `splits`. Digest 0, for unread, is ignored.

        `digests` are uint64 pixel digests. `splits` is a split code (TRAIN, VAL or TEST) per digest, or one for all.
        """
        earliest = pd.Series(splits, digests, np.int8).groupby(level=0).min().drop(0, errors="ignore")
        return cls(earliest.index.to_numpy(np.uint64), earliest.to_numpy())

    @classmethod
    def from_frames(cls, frames: Frames) -> Self:
        """Return the record of the split of `frames`. For a large data set it holds a sample of each patient's images.

        If `frames` have ids, this creates the user's key when there is none.
        """
        split_codes = get_split_codes(frames.table)
        record = cls.from_digests(get_pixel_digests(frames), split_codes)
        study_splits = pd.Series(split_codes).groupby(frames.table["study"].to_numpy()).min()
        # The absence of an id shows nothing if some recorded patients have none.
        return record._add_ids(frames.ids, study_splits, with_formats=not frames.unidentified_mask.any())

    @classmethod
    def from_run(cls, frames: Frames, trained: Frames, *, with_validation: bool = False) -> Self:
        """Return the record of a run.

        Args:
            frames: The run's split data.
            trained: The frames that it trained on, which may include unlabelled ones. All are recorded.
            with_validation: Whether it also trained on the validation split.
        """
        record = cls.from_frames(frames) | cls.from_digests(read_pixel_digests(trained.table["path"]))
        record = record._add_ids(trained.ids, pd.Series({UNLABELLED_STUDY: TRAIN}))
        # Pseudo-studies are redrawn when a data set grows, so a sample cannot represent one.
        held_out = frames.table[frames.pseudo_study_mask & (frames.table["split"] != "train")]
        if len(held_out):
            record |= cls.from_digests(read_pixel_digests(held_out["path"]), get_split_codes(held_out))
        if not with_validation:
            return record
        ids = record.ids.assign(split=_move_validation_to_training(record.ids["split"].to_numpy()))
        return replace(record, splits=_move_validation_to_training(record.splits), ids=ids)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the record stored at `path`, with those of its keys that the user or an enclosing run has.

        Raises:
            UserError: The file is missing or damaged, or a key file is invalid.
        """
        try:
            tensors = load(path.read_bytes())
            record = cls.from_digests(tensors["digests"], tensors.get("sides", TRAIN))
            if "is_complete" not in tensors:  # earlier releases recorded only images
                return replace(record, has_rgb_digests=True)
            ids = pd.DataFrame({name: tensors[f"ids/{name}"] for name in _ID_DTYPES})
        except (FileNotFoundError, SafetensorError, KeyError, ValueError) as error:
            raise UserError(f"{path}: it is missing or damaged; copy its directory again") from error
        key_ids = set(ids["key"].unique())
        keys = tuple(key for key in find_keys(path.resolve().parents[:2]) if compute_key_id(key) in key_ids)
        is_complete = bool(tensors["is_complete"].all())
        return replace(record, ids=ids, is_complete=is_complete, has_rgb_digests="rgb" in tensors, keys=keys)

    @property
    def has_held_out_images(self) -> bool:
        """Whether held-out images are recorded too. A search of release 0.1.0 recorded only its training images."""
        return bool((self.splits != TRAIN).any())

    @property
    def lacks_key(self) -> bool:
        """Whether some `ids` are recorded under a key that is not among `keys`."""
        return not self.ids["key"].isin([compute_key_id(key) for key in self.keys]).all()

    def to_bytes(self) -> bytes:
        """Return the record, without `keys`, as the content of a safetensors file."""
        tensors = {"digests": self.digests, "sides": self.splits, "is_complete": np.array([self.is_complete])}
        tensors |= {f"ids/{name}": np.array(self.ids[name], dtype) for name, dtype in _ID_DTYPES.items()}
        if self.has_rgb_digests:
            tensors["rgb"] = np.array([True])
        return save(tensors)

    def __or__(self, other: Self) -> Self:
        """Return the union of both records, with each image and id under its earliest split."""
        return replace(
            self.from_digests(np.r_[self.digests, other.digests], np.r_[self.splits, other.splits]),
            ids=_keep_earliest_ids(pd.concat([self.ids, other.ids])),
            is_complete=self.is_complete and other.is_complete,
            has_rgb_digests=self.has_rgb_digests or other.has_rgb_digests,
            keys=tuple(dict.fromkeys(self.keys + other.keys)),
        )

    def read_digests(self, frames: Frames) -> np.ndarray:
        """Return the pixel digests of `frames` to look up in this record, with 0 for those that are not read."""
        return self._select_digests(frames.table["path"], get_pixel_digests(frames))

    def _select_digests(self, paths: pd.Series, digests: np.ndarray) -> np.ndarray:
        """Return the `digests` of `paths`, but a video frame's RGB digest where that has an earlier recorded split."""
        if not self.has_rgb_digests:
            return digests
        rgb_digests = convert_to_rgb_digests(paths, digests)
        return np.where(self.get_image_splits(rgb_digests) < self.get_image_splits(digests), rgb_digests, digests)

    def get_image_splits(self, digests: np.ndarray) -> np.ndarray:
        """Return the recorded split code of each of the pixel `digests`, or UNASSIGNED if it is not recorded."""
        return np.r_[self.splits, UNASSIGNED][pd.Index(self.digests).get_indexer(pd.Index(digests))]

    def get_id_splits(self, frames: Frames) -> np.ndarray:
        """Return, for each of `frames`, the earliest recorded split code of any id of its patient, or UNASSIGNED."""
        study_splits = self._match_ids(frames).groupby("study")["split"].min()
        study_codes, studies = pd.factorize(frames.table["study"])
        splits = study_splits.reindex(list(studies), fill_value=UNASSIGNED).to_numpy(np.int8)[study_codes]
        return pd.Series(splits).groupby(pd.factorize(frames.table["patient"])[0]).transform("min").to_numpy()

    def get_patient_splits(self, frames: Frames) -> np.ndarray:
        """Return, for each of `frames`, the recorded split code of its patient, or UNASSIGNED.

        That is the earliest split of the patient's ids and identifying images. A frame without ids is matched alone.
        """
        digests = self.read_digests(frames)
        splits = np.minimum(self._match_patient_images(digests, frames.table["patient"]), self.get_id_splits(frames))
        return np.where(frames.unidentified_mask, self.get_image_splits(digests), splits)

    def get_recorded_splits(self, frames: Frames) -> np.ndarray:
        """Return, for each of `frames`, the earliest recorded split code of its image or its patient, or UNASSIGNED."""
        return np.minimum(self.get_image_splits(self.read_digests(frames)), self.get_patient_splits(frames))

    def matches_split(self, frames: Frames) -> bool:
        """Return whether every recorded image and id among `frames` is still in its recorded split."""
        recorded = np.minimum(self.get_image_splits(self.read_digests(frames)), self.get_id_splits(frames))
        return bool(((recorded == UNASSIGNED) | (recorded == get_split_codes(frames.table))).all())

    def count_training_images(self, frames: Frames) -> int:
        """Return how many of `frames` are recorded as training images."""
        paths = frames.table["path"]
        return int((self.get_image_splits(self._select_digests(paths, read_pixel_digests(paths))) == TRAIN).sum())

    def find_trained_patients(self, frames: Frames) -> np.ndarray:
        """Return a mask of the `frames` whose patient, or pseudo-study, was trained on."""
        image_splits = self._match_patient_images(self.read_digests(frames), frames.table["patient"])
        return np.minimum(image_splits, self.get_id_splits(frames)) == TRAIN

    def verify_held_out(self, frames: Frames, held_out_mask: np.ndarray) -> Verification:
        """Return how much of the record `frames` match, and whether that shows the held-out patients to be unseen.

        Failing to find a patient is no evidence by itself. The patients are verified if the record holds out every one
        of them, if their ids are comparable with the recorded ones, or if the data holds nearly all the seen images.
        Ids are comparable if the data shares some with the record, or if all held-out ids are in recorded formats.

        Args:
            frames: All the data, with digests. Its training frames are evidence too.
            held_out_mask: A boolean per frame: whether it is scored. The caller has excluded the seen patients.
        """
        digests = get_pixel_digests(frames)
        if self.has_rgb_digests:  # a merged record may have a video frame under both of its digests
            digests = np.r_[digests, convert_to_rgb_digests(frames.table["path"], digests)]
        is_image_matched = pd.Index(self.digests).isin(digests)
        matched_ids = self._match_ids(frames)
        lacks_ids = frames.unidentified_mask[held_out_mask].any()
        is_seen_image = self.splits < TEST
        has_comparable_ids = len(matched_ids) > 0 or self._has_id_formats(frames, held_out_mask)
        is_shown = (
            (has_comparable_ids and not self.lacks_key and not lacks_ids)
            or is_image_matched[is_seen_image].sum() >= _MIN_MATCHED_IMAGE_FRACTION * is_seen_image.sum()
            or (self.get_patient_splits(frames)[held_out_mask] != UNASSIGNED).all()
        )
        failures: dict[Reason, bool] = {
            "inherited": not self.is_complete,
            "training_only": not self.has_held_out_images,
            "key_missing": self.lacks_key and not is_shown,
            "no_match": not is_shown,
            "no_patient_ids": bool(lacks_ids),
        }
        return Verification(
            reason=next((reason for reason, has_failed in failures.items() if has_failed), None),
            recorded_patients=int((self.ids["kind"] == _PATIENT).sum()),
            matched_patients=matched_ids.loc[matched_ids["kind"] == _PATIENT, "digest"].nunique(),
            recorded_images=len(self.digests),
            matched_images=int(is_image_matched.sum()),
        )

    def _add_ids(self, ids: pd.DataFrame, study_splits: pd.Series, *, with_formats: bool = False) -> Self:
        """Return a copy that also records those `ids`, as in `Frames.ids`, whose study has one of `study_splits`.

        `with_formats` also records their formats.
        """
        ids = ids[ids["study"].isin(study_splits.index)]
        if ids.empty:
            return self
        rows = _list_ids(ids, for_lookup=False)
        if with_formats:
            rows = pd.concat([rows, _list_id_formats(ids)])
        key = load_or_create_key()
        digests = compute_id_digests(key, rows["text"])
        rows = rows.assign(key=compute_key_id(key), digest=digests, split=rows["study"].map(study_splits))
        keys = tuple(dict.fromkeys((*self.keys, key)))
        return replace(self, ids=_keep_earliest_ids(pd.concat([self.ids, rows])), keys=keys)

    def _has_id_formats(self, frames: Frames, mask: np.ndarray) -> bool:
        """Return whether the patient ids of all the `frames` in `mask` are in recorded formats."""
        ids = frames.ids[frames.ids["study"].isin(frames.table["study"][mask].unique())]
        formats = _list_id_formats(ids)["text"].unique()
        is_recorded = [np.isin(compute_id_digests(key, formats), self.ids["digest"]) for key in self.keys]
        return bool(np.any(is_recorded, axis=0).all())

    def _match_ids(self, frames: Frames) -> pd.DataFrame:
        """Return the rows of `ids` that `frames` have under any available key, each with the matching `study`."""
        queries = _list_ids(frames.ids[frames.ids["study"].isin(frames.table["study"].unique())], for_lookup=True)
        tables = [queries[["study"]].assign(digest=compute_id_digests(key, queries["text"])) for key in self.keys]
        return pd.concat(tables).merge(self.ids) if tables else _create_empty_ids().assign(study="")

    def _match_patient_images(self, digests: np.ndarray, patients: pd.Series) -> np.ndarray:
        """Return, for each frame, the earliest recorded split of any image that identifies its patient.

        `digests` (uint64) and `patients` have one entry per frame, and a patient with no recorded image gets
        UNASSIGNED. An image that `GENERIC_IMAGE_PATIENTS` or more patients have is ignored, except for a patient with
        mostly such frames.
        """
        splits = self.get_image_splits(digests)
        table = pd.DataFrame({"patient": pd.factorize(patients)[0], "digest": digests, "split": splits})
        readable = table[table["digest"] != 0]
        is_generic = readable.groupby("digest")["patient"].transform("nunique") >= GENERIC_IMAGE_PATIENTS
        identifying = readable[~is_generic | (is_generic.groupby(readable["patient"]).transform("mean") > 0.5)]
        return table["patient"].map(identifying.groupby("patient")["split"].min()).fillna(UNASSIGNED).to_numpy(np.int8)


def _list_ids(ids: pd.DataFrame, *, for_lookup: bool) -> pd.DataFrame:
    """Return the `study`, `kind` and hashed `text` to record for `ids`, as in `Frames.ids`, or else to look up."""
    rows = []
    for study, study_id, patient_id in ids.itertuples(index=False):
        study_kind = _STUDY_WITH_PATIENT if bool(patient_id) != for_lookup else _STUDY_WITHOUT_PATIENT
        rows.append((study, _PATIENT, f"{_PATIENT}:{patient_id or study_id}"))
        rows.append((study, study_kind, f"{study_kind}:{study_id}"))
    return pd.DataFrame(rows, columns=["study", "kind", "text"])


def _list_id_formats(ids: pd.DataFrame) -> pd.DataFrame:
    """Return the `study`, `kind` and hashed `text` of the format of each patient id in `ids`, as in `Frames.ids`."""

    def mask_number(number: re.Match[str]) -> str:
        return "#" * len(number[0]) if len(number[0]) > _MAX_SERIAL_DIGITS else "#"

    rows = [
        (study, _ID_FORMAT, f"{_ID_FORMAT}:{re.sub(r'\d+', mask_number, patient_id or study_id)}")
        for study, study_id, patient_id in ids.itertuples(index=False)
    ]
    return pd.DataFrame(rows, columns=["study", "kind", "text"])


def _keep_earliest_ids(ids: pd.DataFrame) -> pd.DataFrame:
    """Return each of `ids` once, with its earliest split. They are sorted by digest, so the order reveals no id."""
    earliest = ids.groupby(["key", "digest", "kind"], as_index=False)["split"].min()
    return pd.DataFrame(earliest).astype(_ID_DTYPES)


def _move_validation_to_training(splits: np.ndarray) -> np.ndarray:
    """Return the split codes `splits` with TRAIN in place of VAL."""
    return np.where(splits == VAL, TRAIN, splits).astype(np.int8)
