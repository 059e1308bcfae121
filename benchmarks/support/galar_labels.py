"""Galar's label files in their published form, rebuilt from the runs in `galar/events.csv`."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

ORGANS = ("mouth", "esophagus", "stomach", "small intestine", "colon")
HEADER = (
    "index,z-line,pylorus,ampulla of vater,ileocecal valve,section,mouth,esophagus,stomach,small intestine,colon,"
    "ulcer,polyp,active bleeding,blood,erythema,erosion,angiectasia,IBD,foreign body,esophagitis,varices,hematin,"
    "celiac,cancer,lymphangioectasis,frame"
)


def write_galar_labels(events: Path, directory: Path, *, studies: Iterable[int] = range(1, 81)) -> None:
    """Write `Labels/<study>.csv` under `directory` for each of `studies`, from the run-length table `events`."""
    runs = pd.read_csv(events, keep_default_na=False)
    label_columns = HEADER.split(",")[1:-1]
    (directory / "Labels").mkdir(parents=True, exist_ok=True)
    for study in studies:
        stride = 1 if 39 <= study <= 60 else 5
        lines = [HEADER]
        for _, first_index, last_index, label_text in runs[runs["study"] == study].itertuples(index=False):
            labels = label_text.split("|")
            section = next((organ for organ in ORGANS if organ in labels), "")
            cells = ",".join(section if name == "section" else str(int(name in labels)) for name in label_columns)
            lines += [f"{index},{cells},{index * stride}" for index in range(first_index, last_index + 1)]
        (directory / "Labels" / f"{study}.csv").write_text("\n".join(lines) + "\n")
