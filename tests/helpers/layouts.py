"""Tiny data sets on disk in each of the six layouts. A frame's colour encodes its organ, and a patch its finding.

Each writer fills a directory, and returns the path that a user would pass to `--data`.
"""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

IMAGE_SIZE = 48
ORGAN_COLOURS = {
    "mouth": (230, 200, 200),
    "esophagus": (200, 90, 170),
    "stomach": (210, 60, 50),
    "small intestine": (200, 150, 50),
    "colon": (70, 120, 50),
}
PATCH_COLOURS = [(0, 0, 255), (0, 255, 255)]
GALAR_COLUMNS = (
    "index,z-line,pylorus,ampulla of vater,ileocecal valve,section,mouth,esophagus,stomach,small intestine,colon,"
    "ulcer,polyp,active bleeding,blood,erythema,erosion,angiectasia,IBD,foreign body,esophagitis,varices,hematin,"
    "celiac,cancer,lymphangioectasis,frame"
)
CV2024_CLASSES = "Angioectasia,Bleeding,Erosion,Erythema,Foreign Body,Lymphangiectasia,Normal,Polyp,Ulcer,Worms"
ORGAN_SEQUENCE = ["mouth"] * 3 + ["esophagus"] * 3 + ["stomach"] * 5 + ["small intestine"] * 9 + ["colon"] * 4


def write_frame(path, organ="small intestine", finding=None, **save_options):
    """Write an image whose noise is seeded by `path`, in the colour of `organ`, with a patch for `finding`."""
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    pixels = np.array(ORGAN_COLOURS[organ]) + rng.integers(-12, 13, (IMAGE_SIZE, IMAGE_SIZE, 3))
    if finding is not None:
        top, left = rng.integers(8, 20, 2)
        pixels[top : top + 20, left : left + 20] = PATCH_COLOURS[finding]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path, **save_options)


def get_finding(position):
    """Return the finding of the frame at `position`: 0 and 1 alternately on every third frame, and otherwise None."""
    return position // 3 % 2 if position % 3 == 2 else None


def write_manifest(directory: Path, studies=8) -> Path:
    rows = []
    for study in range(1, studies + 1):
        for frame, organ in enumerate(ORGAN_SEQUENCE):
            path = f"p{study}/{frame}.png"
            write_frame(directory / path, organ, get_finding(frame))
            rows.append((path, f"p{study}", frame, organ, int(get_finding(frame) is not None)))
    table = pd.DataFrame(rows, columns=["path", "study", "frame", "organ", "anomaly"])
    table.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


def write_galar(directory: Path, studies=(1, 2, 3, 4, 39, 40, 61, 62)) -> Path:
    """Write Galar's layout. The findings are ulcer, which the paper counts, and hematin, which it does not."""
    labels = directory / "Galar_labels_and_metadata" / "Labels"
    labels.mkdir(parents=True)
    systems = {study: "Olympus" if 39 <= study <= 60 else "PillCam" for study in studies}
    for study in studies:
        archive = (study - 1) // 10 * 10
        rows = []
        for position, organ in enumerate(ORGAN_SEQUENCE):
            index = 20 + position
            finding = get_finding(position)
            frame = index if systems[study] == "Olympus" else 5 * index
            write_frame(
                directory / f"Galar_Frames_{archive + 1}_to_{archive + 10}/{study}/frame_{frame:06}.PNG", organ, finding
            )
            flags = {organ: 1, "ulcer": int(finding == 0), "hematin": int(finding == 1)}
            rows.append({"index": index, "frame": frame, "section": organ, **flags})
        table = pd.DataFrame([dict.fromkeys(GALAR_COLUMNS.split(","), 0) | row for row in rows])
        if study == studies[1]:
            table.insert(0, "bubbles", 1)
        table.to_csv(labels / f"{study}.csv", index=False)
    metadata = "".join(f"{study}.csv,{system},F,50\n" for study, system in systems.items())
    (labels.parent / "metadata.csv").write_text("File Name,Capsule System,Gender,Age\n" + metadata)
    return directory


def write_rhode_island(directory: Path) -> Path:
    names = {"esophagus": "1_esophagus", "stomach": "2_stomach", "small intestine": "3_small_bowel", "colon": "4_colon"}
    lists = {"train": "organ,path\n", "valid": "organ,path\n"}
    for study in range(1, 9):
        for frame, organ in enumerate(ORGAN_SEQUENCE[3:], 1):
            path = f"s{study:03}/{names[organ]}/image-{frame:05}.png"
            write_frame(directory / path, organ, format="JPEG")
            if study > 2 and frame % 5:
                lists["train" if frame % 3 else "valid"] += f"{names[organ]},{path}\n"
    for name, text in lists.items():
        (directory / f"path_{name}.csv").write_text(text)
    (directory / "path_test.csv").write_bytes(b"s001\r\ns002\r\n")
    return directory


def write_kvasir_capsule(directory: Path) -> Path:
    spellings = {
        None: ("normal_clean_mucosa", "Normal clean mucosa", "Normal"),
        0: ("blood_fresh", "Blood - fresh", "Blood"),
        1: ("Foreign body", "Foreign Body", "Foreign Bodies"),
    }
    metadata = ["filename;video_id;frame_number;finding_category;finding_class;x1;y1;x2;y2;x3;y3;x4;y4"]
    folds = [["filename,label"], ["filename,label"]]
    for video in range(8):
        for frame in range(18):
            name = f"{video + 10:016x}_{frame}.jpg"
            directory_name, metadata_name, fold_name = spellings[get_finding(frame)]
            write_frame(directory / "labelled_images" / directory_name / name, finding=get_finding(frame))
            metadata.append(f"{name};{name[:16]};{frame};Luminal;{metadata_name};;;;;;;")
            folds[video * 18 + frame > 80].append(f"{name},{fold_name}")
    for name, lines in (("metadata", metadata), ("split_0", folds[0]), ("split_1", folds[1])):
        (directory / f"{name}.csv").write_bytes("\r\n".join(lines).encode())
    return directory


def write_cv2024(directory: Path) -> Path:
    images = [("KVASIR", f"{video + 10:016x}_{frame}.jpg", frame) for video in range(6) for frame in range(18)]
    images += [("SEE-AI", f"image{number:05}.jpg", number) for number in range(40)]
    images += [("AIIMS", f"ulcer1_{number}.jpg", 5) for number in range(4)]
    rows = {"training": [], "validation": []}
    for count, (source, name, position) in enumerate(images):
        part = "validation" if count % 4 == 3 else "training"
        label = {None: "Normal", 0: "Bleeding", 1: "Ulcer"}[get_finding(position)]
        write_frame(directory / part / label / source / name, finding=get_finding(position))
        flags = {other: int(other == label) for other in CV2024_CLASSES.split(",")}
        rows[part].append({"image_path": f"{part}\\{label}\\{source}\\{name}", "Dataset": source, **flags})
    for part, part_rows in rows.items():
        pd.DataFrame(part_rows).to_excel(directory / part / f"{part}_data.xlsx", index=False)
    return directory


def write_class_directories(directory: Path) -> Path:
    for name, finding in (("bleeding", 0), ("non-bleeding", None)):
        for number in range(1, 61):
            write_frame(directory / name / f"img{number}.jpg", finding=finding)
    return directory


LAYOUTS = {
    "manifest": write_manifest,
    "galar": write_galar,
    "rhode_island": write_rhode_island,
    "kvasir_capsule": write_kvasir_capsule,
    "cv2024": write_cv2024,
    "classes": write_class_directories,
}
