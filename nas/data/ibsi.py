"""First-order and texture features of an image region, as defined by the IBSI, with MIRP's names and conventions.

The texture families are the grey-level co-occurrence (GLCM), run-length (GLRLM) and size-zone (GLSZM) matrices.
"""

import numpy as np
from numba import njit

LEVEL_COUNT = 32
_DIRECTIONS = (0, 1), (1, -1), (1, 0), (1, 1)  # merged into one matrix, which makes features nearly rotation-invariant
_RUN_NAMES = "sre lre lgre hgre srlge srhge lrlge lrhge glnu glnu_norm rlnu rlnu_norm r_perc gl_var rl_var rl_entr"
_ZONE_NAMES = "sze lze lgze hgze szlge szhge lzlge lzhge glnu glnu_norm zsnu zsnu_norm z_perc gl_var zs_var zs_entr"


def compute_region_features(image: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Return the 80 features of `image` within the boolean `mask`, by name in MIRP's order; NaN where undefined.

    `image` is one channel (height, width), and `mask` has the same shape. Texture features use `LEVEL_COUNT` equal bins
    between the region's minimum and maximum.
    """
    values = image[mask]
    levels = np.zeros(image.shape, np.uint8)  # 0 is outside the mask
    if value_range := np.ptp(values):
        levels[mask] = np.minimum(np.floor(LEVEL_COUNT * (values - values.min()) / value_range) + 1, LEVEL_COUNT)
    else:
        levels[mask] = LEVEL_COUNT // 2
    levels = np.pad(levels, 1)
    pairs, runs = _count_pairs_and_runs(levels)
    families = {
        "stat": _compute_first_order_features(values.astype(np.float64)),
        "cm": _compute_cooccurrence_features(pairs[1:, 1:] + pairs[1:, 1:].T),
        "rlm": _compute_size_features(_RUN_NAMES, runs, len(_DIRECTIONS) * len(values)),
        "szm": _compute_size_features(_ZONE_NAMES, _count_zones(levels), len(values)),
    }
    return {f"{family}_{name}": value for family, features in families.items() for name, value in features.items()}


@njit(cache=True, nogil=True)
def _count_pairs_and_runs(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts `pairs[level, neighbour's level]` and `runs[level, length]`, summed over `_DIRECTIONS`.

    `levels` is the discretised image, with 0 outside the region. Its border must be 0.
    """
    pairs = np.zeros((LEVEL_COUNT + 1, LEVEL_COUNT + 1), np.int64)
    runs = np.zeros((LEVEL_COUNT + 1, max(levels.shape)), np.int64)
    for dy, dx in _DIRECTIONS:
        run_lengths = np.zeros(levels.shape, np.int32)
        for y in range(1, levels.shape[0] - 1):
            for x in range(1, levels.shape[1] - 1):
                level = levels[y, x]
                if level:
                    previous_level = levels[y - dy, x - dx]
                    pairs[level, previous_level] += 1
                    length = 1 + run_lengths[y - dy, x - dx] * (previous_level == level)
                    run_lengths[y, x] = length
                    runs[level, length] += levels[y + dy, x + dx] != level
    return pairs, runs


@njit(cache=True, nogil=True)
def _count_zones(levels: np.ndarray) -> np.ndarray:
    """Return `counts[level, size]` of the 8-connected zones of equal non-zero `levels`, whose border must be 0."""
    unvisited = levels.copy().ravel()
    width = levels.shape[1]
    queue = np.empty(len(unvisited), np.int64)
    zones = []
    for start in range(len(unvisited)):
        level = unvisited[start]
        if level:
            queue[0] = start
            unvisited[start] = 0
            head = 0
            size = 1
            while head < size:
                for offset in (-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1):
                    neighbour = queue[head] + offset
                    if unvisited[neighbour] == level:
                        queue[size] = neighbour
                        unvisited[neighbour] = 0
                        size += 1
                head += 1
            zones.append((level, size))
    counts = np.zeros((LEVEL_COUNT + 1, max([size for _, size in zones]) + 1), np.int32)
    for level, size in zones:
        counts[level, size] += 1
    return counts


def _compute_first_order_features(values: np.ndarray) -> dict[str, float]:
    """Return the IBSI's intensity statistics of the 1-D `values`, by MIRP's names without the `stat_` prefix."""
    values = np.sort(values)
    minimum, p10, p25, median, p75, p90, maximum = np.percentile(values, [0, 10, 25, 50, 75, 90, 100])
    mean = values.mean() if minimum < maximum else minimum
    centred = values - mean
    trimmed = values[(values >= p10) & (values <= p90)]
    squares = centred * centred
    variance = squares.mean()
    energy = np.square(values).sum()
    variation = np.sqrt(variance) / mean if mean else np.nan
    return {
        "mean": mean,
        "var": variance,
        "skew": (squares * centred).mean() / variance**1.5 if variance else 0,
        "kurt": (squares * squares).mean() / variance**2 - 3 if variance else 0,
        "median": median,
        "min": minimum,
        "p10": p10,
        "p90": p90,
        "max": maximum,
        "iqr": p75 - p25,
        "range": maximum - minimum,
        "mad": np.abs(centred).mean(),
        "rmad": np.abs(trimmed - trimmed.mean()).mean(),
        "medad": np.abs(values - median).mean(),
        "cov": variation if variance else 0,
        "qcod": (p75 - p25) / (p75 + p25) if p75 + p25 else 1,
        # With no intensity offset and pixels of unit area these are duplicates, but stored networks take them all.
        **dict.fromkeys(("energy", "energy_offset"), energy),
        **dict.fromkeys(("rms", "rms_offset"), np.sqrt(energy / len(values))),
        **dict.fromkeys(("total_energy", "total_energy_offset"), energy),
    }


def _compute_cooccurrence_features(counts: np.ndarray) -> dict[str, float]:
    """Return the features of the symmetric GLCM `counts`. As in the IBSI, `p` is the probability of levels `i`, `j`.

    `counts` has shape (LEVEL_COUNT, LEVEL_COUNT), and its index 0 is grey level 1.
    """
    joint = counts / counts.sum()
    marginal = joint.sum(1)
    p = joint[counts.nonzero()]
    i, j = (indices + 1 for indices in counts.nonzero())
    difference = abs(i - j)
    level_sum = i + j
    mean, variance = _compute_moments(i, p)
    difference_mean, difference_variance = _compute_moments(difference, p)
    sum_mean, sum_variance = _compute_moments(level_sum, p)
    joint_entropy = _compute_entropy(p)
    marginal_entropy = _compute_entropy(marginal)
    mutual_information = max(2 * marginal_entropy - joint_entropy, 0)
    nonzero_marginal = np.where(marginal, marginal, 1)
    normalised = joint / np.sqrt(np.outer(nonzero_marginal, nonzero_marginal))
    # MIRP's Q matrix, which is zero wherever the GLCM is, in a symmetric form with the same eigenvalues.
    second_eigenvalue = np.linalg.eigvalsh(normalised @ normalised * (counts > 0))[-2]
    return {
        "joint_max": p.max(),
        "joint_avg": mean,
        "joint_var": variance,
        "joint_entr": joint_entropy,
        "diff_avg": difference_mean,
        "diff_var": difference_variance,
        "diff_entr": _compute_entropy(np.bincount(difference, p)),
        "sum_avg": sum_mean,
        "sum_var": sum_variance,
        "sum_entr": _compute_entropy(np.bincount(level_sum, p)),
        "energy": p @ p,
        "contrast": p @ difference**2,
        "dissimilarity": difference_mean,
        "inv_diff": p @ (1 / (1 + difference)),
        "inv_diff_norm": p @ (1 / (1 + difference / LEVEL_COUNT)),
        "inv_diff_mom": p @ (1 / (1 + difference**2)),
        "inv_diff_mom_norm": p @ (1 / (1 + (difference / LEVEL_COUNT) ** 2)),
        "inv_var": (p[difference > 0] / difference[difference > 0] ** 2).sum() if difference.any() else np.nan,
        "corr": p @ ((i - mean) * (j - mean)) / variance if len(p) > 1 else 1,
        "auto_corr": p @ (i * j),
        "clust_tend": sum_variance,
        "clust_shade": p @ (level_sum - sum_mean) ** 3,
        "clust_prom": p @ (level_sum - sum_mean) ** 4,
        "info_corr1": -mutual_information / marginal_entropy if len(p) > 1 else 1,
        "info_corr2": np.sqrt(1 - np.exp(-2 * mutual_information)),
        "mcc": np.sqrt(max(second_eigenvalue, 0)),
    }


def _compute_size_features(names: str, counts: np.ndarray, pixel_count: int) -> dict[str, float]:
    """Return the features of a GLRLM or GLSZM `counts[level, size]`, under the space-separated `names`.

    `pixel_count` is the denominator of the run or zone percentage: the region's pixels, times the directions for runs.
    """
    present_sizes = np.flatnonzero(counts.any(0))
    counts = counts[:, present_sizes]
    levels, columns = counts.nonzero()
    total = counts.sum()
    p = counts[levels, columns] / total
    sizes = present_sizes[columns]
    high = levels**2.0  # the weight of the "high grey level" emphases
    large = sizes**2.0  # the weight of the "long run" and "large zone" emphases
    emphases = 1 / large, large, 1 / high, high, 1 / (high * large), high / large, large / high, high * large
    values = [p @ emphasis for emphasis in emphases]
    for axis in (1, 0):  # by level, then by size
        non_uniformity = np.square(counts.sum(axis) / total).sum()
        values += [non_uniformity * total, non_uniformity]
    values += [total / pixel_count, _compute_moments(levels, p)[1], _compute_moments(sizes, p)[1], _compute_entropy(p)]
    return dict(zip(names.split(), values, strict=True))


def _compute_moments(values: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """Return the mean and variance of a discrete distribution."""
    mean = (probabilities * values).sum()
    return mean, (probabilities * (values - mean) ** 2).sum()


def _compute_entropy(probabilities: np.ndarray) -> float:
    """Return the Shannon entropy of `probabilities`, in bits."""
    nonzero = probabilities[probabilities > 0]
    return -(nonzero * np.log2(nonzero)).sum()
