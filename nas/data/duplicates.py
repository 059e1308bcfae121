"""Near-duplicates: images of one scene that was shifted, relit, mirrored, rotated, resized or re-encoded.

Faiss proposes pairs of grey thumbnails with similar polar descriptors, which are invariant to rotation and mirroring.
OpenCV then aligns each pair, and it is a near-duplicate if the fine texture correlates. Distinct frames of similar
mucosa share colour and shape, but not that texture.
"""

from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xxhash
from threadpoolctl import threadpool_limits

from nas.data.digests import are_images_absent, sample_paths
from nas.data.disk_cache import RecordCache, load_or_compute_array
from nas.data.names import SPLIT_SPELLINGS
from nas.data.parallel import map_parallel
from nas.data.pixels import THUMBNAIL_SIZE, scan_images
from nas.data.simulator import is_simulated
from nas.progress import SILENT, Progress

_ALGORITHM_VERSION = 1  # part of the cache key
# Roboflow exports each crop or other augmentation of `a.jpg` as `a_jpg.rf.<hash>.jpg`.
_AUGMENTED_COPY_PATTERN = r"(?P<directory>[^/]*)/(?P<stem>[^/]+?)\.rf\.[^/]+$"
_MIN_SIMILARITY = 0.9  # correlation of aligned texture. Distinct capsule frames stay under about 0.8.
_MIN_GRADIENT_AGREEMENT = 2 / 3  # the fraction of pixels whose brightness gradients must point the same way
_MIN_SPECTRUM_CORRELATION = 0.7  # pairs below it are not aligned
_CANDIDATE_COUNT = 4
_BATCH_SIZE = 256
_MAX_EXACT_SEARCH = 4_096  # frames; more are clustered, and a query probes only the nearest clusters
_RING_RADII = np.linspace(2.5, 11.5, 8)
_HARMONIC_COUNT = 10
_ANGLE_COUNT = 64
_CENTRE_OFFSETS = np.array(sorted(product((0, -1.4, 1.4), repeat=2), key=np.linalg.norm))  # of the rings, for shifts
_Y, _X = np.mgrid[:THUMBNAIL_SIZE, :THUMBNAIL_SIZE] - (THUMBNAIL_SIZE - 1) / 2
_DISC_MASK = (np.hypot(_Y, _X) <= 13.5).astype(np.float32)  # excludes the black border that capsule frames share
_CORE_MASK = np.hypot(_Y, _X) <= 11.5


def may_have_duplicates(table: pd.DataFrame) -> bool:
    """Return whether the images of `table` are present and not all simulated; the simulator repeats no frame.

    Both conditions are tested on an evenly spaced sample of its paths.
    """
    return not are_images_absent(table["path"]) and not all(map(is_simulated, sample_paths(table)))


def find_near_duplicates(paths: pd.Series, reference_paths: pd.Series, progress: Progress = SILENT) -> np.ndarray:
    """Return a mask of the `paths` that have a near-duplicate in `reference_paths`, reporting to `progress`."""
    return np.bincount(find_duplicate_pairs(paths, reference_paths, progress)[:, 0], minlength=len(paths)) > 0


def group_near_duplicates(paths: pd.Series, progress: Progress = SILENT) -> np.ndarray:
    """Return a group number for each of `paths`: its connected component in the graph of near-duplicates."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pairs = find_duplicate_pairs(paths, progress=progress)
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(paths),) * 2))[1]


def find_duplicate_pairs(
    paths: pd.Series, reference_paths: pd.Series | None = None, progress: Progress = SILENT
) -> np.ndarray:
    """Return near-duplicates as (pairs, 2) indices into `paths` and `reference_paths`. The result is cached on disk.

    Each of `paths` has at most one match, or if `reference_paths` is None, a few among the other `paths`. Files that
    are named as augmented copies of one original match. Otherwise unreadable images, those under `THUMBNAIL_SIZE`
    pixels per side and mirror-symmetric ones have no match.
    """
    if not len(paths) or (reference_paths is not None and not len(reference_paths)):
        return np.zeros((0, 2), np.int64)
    image_pairs = _match_images(paths, reference_paths, progress)
    name_pairs = _match_original_names(paths, reference_paths)
    if reference_paths is not None:
        name_pairs = name_pairs[~np.isin(name_pairs[:, 0], image_pairs[:, 0])]
    return np.concatenate([image_pairs, name_pairs])


def _match_original_names(paths: pd.Series, reference_paths: pd.Series | None) -> np.ndarray:
    """Return (pairs, 2) indices of each of `paths` and the first of `reference_paths` with the same original image.

    If `reference_paths` is None, the match is an earlier one of `paths`.
    """
    names = _get_original_names(paths)
    references = (names if reference_paths is None else _get_original_names(reference_paths)).drop_duplicates()
    matches = names.map(pd.Series(references.index, references)).dropna()
    pairs = np.column_stack([matches.index, matches]).astype(np.int64)
    return pairs[pairs[:, 0] != pairs[:, 1]] if reference_paths is None else pairs


def _get_original_names(paths: pd.Series) -> pd.Series:
    """Return the name of the original of each of `paths` that is named as an augmented copy, indexed by position.

    The name includes the directory, which is a class or a study, unless that directory is a split.
    """
    paths = paths.reset_index(drop=True).astype("str")
    parts = paths[paths.str.contains(".rf.", regex=False)].str.extract(_AUGMENTED_COPY_PATTERN).dropna()
    directories = parts["directory"].mask(parts["directory"].str.lower().isin(SPLIT_SPELLINGS), "")
    return directories + "/" + parts["stem"]


def _match_images(paths: pd.Series, reference_paths: pd.Series | None, progress: Progress) -> np.ndarray:
    """Return the pairs of `find_duplicate_pairs` that the thumbnails of `paths` and `reference_paths` show."""
    queries = _load_thumbnails(paths, progress)
    references = queries if reference_paths is None else _load_thumbnails(reference_paths, progress)
    if not (len(queries.rows) and len(references.rows)):
        return np.zeros((0, 2), np.int64)
    key = (_ALGORITHM_VERSION, queries.digest, reference_paths is None or references.digest)
    return load_or_compute_array("images/copies", key, partial(_search_pairs, queries, references, progress))


@dataclass(frozen=True)
class _ThumbnailSet:
    """The cached grey thumbnails of a sequence of images, the indices of the usable ones, and a digest of them all."""

    cache: RecordCache
    rows: np.ndarray  # of the usable images. One that is smaller than a thumbnail has too little texture.
    digest: str

    @property
    def batches(self) -> list[np.ndarray]:
        """`rows`, in consecutive slices of up to `_BATCH_SIZE`."""
        return [self.rows[start : start + _BATCH_SIZE] for start in range(0, len(self.rows), _BATCH_SIZE)]


class _Thumbnail(NamedTuple):
    """A square thumbnail's grey levels (0 to 255, as floats) and its band-pass texture."""

    grey: np.ndarray
    texture: np.ndarray


def _load_thumbnails(paths: pd.Series, progress: Progress) -> _ThumbnailSet:
    """Return the thumbnails of `paths`, caching new ones. `rows` omits unreadable images and those below that size."""
    records, _, thumbnails = scan_images(paths, progress)
    rows = np.flatnonzero(np.minimum(records["width"], records["height"]) >= THUMBNAIL_SIZE)
    return _ThumbnailSet(thumbnails, rows, xxhash.xxh3_64_hexdigest(records["digest"].tobytes()))


def _import_faiss() -> ModuleType:
    """Return faiss, limited to one OpenMP thread in the calling thread. Call this in every thread that uses it.

    On macOS its OpenMP runtime and torch's crash if both start threads (pytorch#149201).
    """
    import faiss

    faiss.omp_set_num_threads(1)
    return faiss


def _search_pairs(queries: _ThumbnailSet, references: _ThumbnailSet, progress: Progress) -> np.ndarray:
    """Return near-duplicates as (pairs, 2) indices into the paths of `queries` and `references`, using all cores.

    If both are the same object, no image is paired with itself.
    """
    batches = []
    with threadpool_limits(1, "blas"):
        index = _ReferenceIndex(references)
        match_batch = partial(index.match_batch, queries, _calibrate_threshold(queries, references))
        for count, pairs in enumerate(map_parallel(match_batch, queries.batches), 1):
            batches.append(pairs)
            progress.advance("Finding near-duplicates", min(count * _BATCH_SIZE, len(queries.rows)), len(queries.rows))
    return np.concatenate(batches)


class _ReferenceIndex:
    """A nearest-neighbour index of the reference images' descriptors, with their polar spectra in half precision."""

    def __init__(self, references: _ThumbnailSet) -> None:
        """Index the usable `references`: exactly up to `_MAX_EXACT_SEARCH` images, and approximately above."""
        self._references = references
        self._spectra = np.concatenate(list(map_parallel(self._pack_spectra, references.batches)))
        count = len(self._spectra)
        faiss = _import_faiss()
        sample = _compute_descriptors(self._unpack_spectra(slice(None, None, count // 30_000 + 1)))
        self._index: Any = faiss.IndexFlatL2(sample.shape[1])
        if count > _MAX_EXACT_SEARCH:
            self._index = faiss.index_factory(sample.shape[1], f"IVF{round(count**0.5)},SQ8")
            self._index.nprobe = 4
            self._index.cp.min_points_per_centroid = 1
            self._index.train(sample)
        for start in range(0, count, 16_384):
            self._index.add(_compute_descriptors(self._unpack_spectra(slice(start, start + 16_384))))

    def match_batch(self, queries: _ThumbnailSet, threshold: float, rows: np.ndarray) -> np.ndarray:
        """Return the (query, reference) pairs for these `rows` of `queries` whose similarity reaches `threshold`.

        The shape is (pairs, 2). A mirror-symmetric query has no pair, and any other has at most one unless `queries` is
        the indexed set itself.

        `rows` and both columns are indices into the paths from which each set was loaded. `threshold` is a correlation.
        """
        is_self_search = queries is self._references
        pixels = queries.cache.read_records(rows)
        spectra = _compute_spectra(pixels, centre_count=len(_CENTRE_OFFSETS))
        candidates = self._find_candidates(spectra, rows if is_self_search else None)
        query_thumbnails = _make_thumbnails(pixels[candidates[:, 0]])
        reference_thumbnails = _make_thumbnails(self._references.cache.read_records(candidates[:, 1]))
        pairs = []
        is_symmetric: dict[int, bool] = {}  # of the queries that have matched
        for (query, reference_row, centre, rotation), query_thumbnail, reference_thumbnail in zip(
            candidates.tolist(), query_thumbnails, reference_thumbnails, strict=True
        ):
            if query in is_symmetric and (is_symmetric[query] or not is_self_search):
                continue  # between two sets, one match is enough
            if _compute_similarity(query_thumbnail, reference_thumbnail, rotation, centre) >= threshold:
                if query not in is_symmetric:
                    is_symmetric[query] = _is_symmetric(query_thumbnail, spectra[query])
                if not is_symmetric[query]:
                    pairs.append((rows[query], reference_row))
        return np.array(pairs, np.int64).reshape(-1, 2)

    def _find_candidates(self, spectra: np.ndarray, excluded_rows: np.ndarray | None) -> np.ndarray:
        """Return a row of (index in `spectra`, reference row, centre index, rotation) for each pair worth aligning.

        These are each query's `_CANDIDATE_COUNT` nearest references whose spectra correlate above
        `_MIN_SPECTRUM_CORRELATION`. `excluded_rows` has one reference row to skip per query; None skips none.

        `spectra` is complex64 (queries, centres, rings, harmonics), and the result is an integer array (pairs, 4). A
        reference row indexes the references' paths, and a centre index `_CENTRE_OFFSETS`. A rotation counts steps of 2π
        / `_ANGLE_COUNT`, and also mirrors from `_ANGLE_COUNT` up.
        """
        _import_faiss()
        results = self._index.search(_compute_descriptors(spectra), _CANDIDATE_COUNT + 1)
        distances, neighbours = (result.reshape(len(spectra), -1) for result in results)
        distances[neighbours < 0] = np.inf
        if excluded_rows is not None:
            distances[self._references.rows[neighbours] == excluded_rows[:, None]] = np.inf
        queries, columns = _select_nearest_distinct(distances, neighbours)
        centres = columns // (_CANDIDATE_COUNT + 1)
        references = neighbours[queries, columns]
        correlations, rotations = _find_best_rotations(spectra[queries, centres], self._unpack_spectra(references))
        candidates = np.column_stack([queries, self._references.rows[references], centres, rotations])
        return candidates[correlations > _MIN_SPECTRUM_CORRELATION]

    def _pack_spectra(self, rows: np.ndarray) -> np.ndarray:
        """Return the centred polar spectra of the references at `rows`, as float16 (frames, rings, 2 × harmonics)."""
        return _compute_spectra(self._references.cache.read_records(rows))[:, 0].view(np.float32).astype(np.float16)

    def _unpack_spectra(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return the complex64 spectra (frames, rings, harmonics) at `indices`, which count usable references only."""
        return self._spectra[indices].astype(np.float32).view(np.complex64)


def _calibrate_threshold(queries: _ThumbnailSet, references: _ThumbnailSet) -> float:
    """Return the similarity threshold. It is higher if random pairs are similar, as drawings of one digit are.

    It ranges from `_MIN_SIMILARITY` to 0.99, with the 90th percentile of the similarity of the non-matching pairs among
    400 drawn from `queries` and `references` with a fixed seed.
    """
    rng = np.random.default_rng(0)
    first, second = (images.cache.read_records(rng.choice(images.rows, 400)) for images in (queries, references))
    rotations = _find_best_rotations(_compute_spectra(first)[:, 0], _compute_spectra(second)[:, 0])[1]
    similarities = map(_compute_similarity, _make_thumbnails(first), _make_thumbnails(second), rotations, strict=True)
    noise_level = np.quantile([value for value in similarities if value < _MIN_SIMILARITY] or [0], 0.9)
    return float(np.interp(noise_level, [0.58, 0.7], [_MIN_SIMILARITY, 0.99]))


def _select_nearest_distinct(distances: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return the rows and the columns of each row's nearest distinct `neighbours`. Overwrites `distances`.

    Both arguments have shape (queries, hits), and `neighbours` holds reference indices. The result's shape is (2,
    selected), with up to `_CANDIDATE_COUNT` per row. An infinite distance is never selected.
    """
    rows = np.arange(len(neighbours))
    selected = []
    for _ in range(_CANDIDATE_COUNT):
        columns = distances.argmin(axis=1)
        selected.append(np.stack([rows, columns])[:, np.isfinite(distances[rows, columns])])
        distances[neighbours == neighbours[rows, columns, None]] = np.inf  # several centres may find one image
    return np.hstack(selected)


def _make_thumbnails(pixels: np.ndarray) -> list[_Thumbnail]:
    """Return a `_Thumbnail`, with its texture extracted, for each of the uint8 grey `pixels` (frames, side, side)."""
    return list(map(_Thumbnail, pixels.astype(np.float32), _extract_texture(pixels), strict=True))


@cache
def _build_gaussian(sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix of a 1-D Gaussian blur, and the factors that normalise the 2-D blur inside the disc.

    Both are float32 (THUMBNAIL_SIZE, THUMBNAIL_SIZE), and memoised. `sigma` is in pixels.
    """
    steps = np.arange(THUMBNAIL_SIZE)
    kernel = np.exp(-((steps[:, None] - steps) ** 2) / (2 * sigma**2)).astype(np.float32)
    kernel[kernel < 1e-4] = 0
    return kernel, _DISC_MASK / np.maximum(kernel @ _DISC_MASK @ kernel, 1e-9)


def _blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    """Return `images` (frames, side, side) blurred by a Gaussian of `sigma` pixels. Both are 0 outside `_DISC_MASK`."""
    kernel, normalisation = _build_gaussian(sigma)
    return kernel @ images @ kernel * normalisation


def _extract_texture(pixels: np.ndarray, scale: float = 1) -> np.ndarray:
    """Return a difference of Gaussians, contrast-normalised so that neither lighting nor one strong edge dominates.

    `pixels` (grey levels, 0 to 255) and the result have shape (frames, side, side), and the result is 0 outside
    `_DISC_MASK`. The Gaussians' standard deviations are 0.6 and 2 pixels, times `scale`.
    """
    grey = pixels * _DISC_MASK
    band = _blur_images(grey, 0.6 * scale) - _blur_images(grey, 2 * scale)
    return band / (np.sqrt(_blur_images(band * band, 3)) + 0.5)


@cache
def _build_polar_basis() -> np.ndarray:
    """Return the (pixels, centres × rings × harmonics × 2) matrix that samples rings and takes their Fourier series."""
    angles = np.arange(32) * 2 * np.pi / 32
    directions = np.array([np.cos(angles), np.sin(angles)])
    points = _CENTRE_OFFSETS[:, :, None, None] + _RING_RADII[:, None] * directions[:, None]
    x_weights = np.maximum(0, 1 - abs(_X.reshape(-1, 1, 1, 1) - points[:, 0]))
    y_weights = np.maximum(0, 1 - abs(_Y.reshape(-1, 1, 1, 1) - points[:, 1]))
    series = np.fft.rfft(x_weights * y_weights * np.sqrt(_RING_RADII)[:, None])[..., 1 : _HARMONIC_COUNT + 1]
    return np.ascontiguousarray(series, np.complex64).view(np.float32).reshape(THUMBNAIL_SIZE**2, -1)


def _compute_spectra(pixels: np.ndarray, *, centre_count: int = 1) -> np.ndarray:
    """Return the thumbnails' complex polar spectra, of unit norm, with shape (frames, centres, rings, harmonics).

    A polar spectrum is the Fourier series of the texture of `pixels` along concentric rings. It is computed about the
    first `centre_count` of `_CENTRE_OFFSETS`, of which the first is the image's centre.

    `pixels` is a batch of uint8 grey thumbnails, (frames, THUMBNAIL_SIZE, THUMBNAIL_SIZE).
    """
    basis = _build_polar_basis()[:, : centre_count * len(_RING_RADII) * _HARMONIC_COUNT * 2]
    values = (_extract_texture(pixels, 2).reshape(len(pixels), -1) @ basis).reshape(len(pixels), centre_count, -1)
    values /= np.maximum(np.linalg.norm(values, axis=2, keepdims=True), 1e-6)
    return values.view(np.complex64).reshape(len(pixels), centre_count, len(_RING_RADII), _HARMONIC_COUNT)


def _compute_descriptors(spectra: np.ndarray) -> np.ndarray:
    """Return features invariant to rotation and mirroring: magnitudes, and cosines of phase shifts between rings.

    `spectra` has shape (..., rings, harmonics), and the result has one row per spectrum.
    """
    spectra = spectra.reshape(-1, *spectra.shape[-2:])[:, 1::2, :8]
    magnitudes = abs(spectra)
    products = (spectra[:, :-1] * spectra[:, 1:].conj()).real
    cosines = 0.5 * products / np.sqrt(magnitudes[:, :-1] * magnitudes[:, 1:] + 1e-9)
    return np.concatenate([magnitudes, cosines], axis=1).reshape(len(spectra), -1)


def _find_best_rotations(
    query: np.ndarray, reference: np.ndarray, *, mirrored_only: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the peak correlation of each pair of `query` and `reference` spectra, and the rotation that gives it.

    Both have shape (pairs, rings, harmonics). A rotation counts steps of 2π / `_ANGLE_COUNT`, and one of `_ANGLE_COUNT`
    or more also mirrors the image. `mirrored_only` considers only those.
    """
    cross = np.stack([(query.conj() * variant).sum(axis=1) for variant in (reference, reference.conj())], axis=1)
    correlations = np.fft.irfft(np.pad(cross, ((0, 0), (0, 0), (1, 0))), _ANGLE_COUNT).reshape(-1, 2 * _ANGLE_COUNT)
    if mirrored_only:
        correlations[:, :_ANGLE_COUNT] = 0
    return correlations.max(axis=1) * _ANGLE_COUNT / 2, correlations.argmax(axis=1)


def _compute_similarity(query: _Thumbnail, reference: _Thumbnail, rotation: int, centre: int = 0) -> float:
    """Return the correlation of two textures under the best affine warp near `rotation` about the query's `centre`.

    It is 0 if the images share only a part, such as one bright spot, or if the alignment does not converge.

    `rotation` counts steps of 2π / `_ANGLE_COUNT`, and mirrors from `_ANGLE_COUNT` up. `centre` indexes
    `_CENTRE_OFFSETS`.
    """
    import cv2

    def warp_image(image: np.ndarray) -> np.ndarray:
        """Return `image`, in the reference's coordinates, resampled into the query's by the current `warp`."""
        return cv2.warpAffine(image, warp, image.shape, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)

    angle = rotation * 2 * np.pi / _ANGLE_COUNT
    middle = np.full(2, (THUMBNAIL_SIZE - 1) / 2)
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear[1] *= -1 if rotation >= _ANGLE_COUNT else 1
    warp: Any = np.column_stack([linear, middle - linear @ (middle + _CENTRE_OFFSETS[centre])]).astype(np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-2)
    mask = _DISC_MASK.astype(np.uint8)
    try:
        _, warp = cv2.findTransformECC(query.texture, reference.texture, warp, cv2.MOTION_AFFINE, criteria, mask, 3)
    except cv2.error:
        return 0
    overlap = _CORE_MASK & (warp_image(_DISC_MASK) > 0.99)
    if overlap.sum() <= 0.7 * _CORE_MASK.sum():
        return 0
    first = query.texture[overlap]
    second = warp_image(reference.texture)[overlap]
    correlation = float(first @ second / (np.sqrt((first @ first) * (second @ second)) + 1))
    if correlation < _MIN_SIMILARITY:
        return correlation
    first, second = (np.array(np.gradient(grey))[:, overlap] for grey in (query.grey, warp_image(reference.grey)))
    norms = np.sqrt(((first * first).sum(axis=0) + 0.05) * ((second * second).sum(axis=0) + 0.05))
    cosines = (first * second).sum(axis=0) / norms
    return correlation if (cosines > 0.7).mean() >= _MIN_GRADIENT_AGREEMENT else 0


def _is_symmetric(thumbnail: _Thumbnail, spectra: np.ndarray) -> bool:
    """Return whether an image matches its mirror image, as a disc or stripes do, and so is too generic to identify.

    `spectra` holds the polar spectra of `thumbnail`, with shape (centres, rings, harmonics).
    """
    correlations, rotations = _find_best_rotations(
        spectra, np.broadcast_to(spectra[0], spectra.shape), mirrored_only=True
    )
    centre = int(correlations.argmax())
    return _compute_similarity(thumbnail, thumbnail, rotations[centre], centre) >= _MIN_SIMILARITY
