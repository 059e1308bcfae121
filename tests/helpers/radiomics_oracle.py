"""MIRP, configured to compute the same features as `compute_frame_features`."""

import logging
import warnings

import mirp
import numpy as np
from PIL import Image

from nas.data.radiomics import build_region_mask

FAMILIES = ["statistics", "glcm", "glrlm", "glszm"]
SETTINGS = {
    "by_slice": True,
    "base_feature_families": FAMILIES,
    "base_discretisation_method": "fixed_bin_number",
    "base_discretisation_n_bins": 32,
    "glcm_spatial_method": "2d_slice_merge",
    "glrlm_spatial_method": "2d_slice_merge",
    "filter_kernels": ["laplacian_of_gaussian", "sobel"],
    "laplacian_of_gaussian_sigma": 1.0,
    "response_map_feature_families": FAMILIES,
    "response_map_discretisation_n_bins": 32,
    "ibsi_compliant": False,  # the IBSI defines no gradient filter
}


def compute_mirp_features(pixels):
    """Return a table with one row per region."""
    grey = np.asarray(Image.fromarray(pixels).convert("L"), np.float64)
    mask = build_region_mask(len(grey))
    logging.disable(logging.INFO)  # MIRP logs two lines per frame on the root logger
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            [table] = mirp.extract_features(image=grey, mask=mask, parallel_backend="none", **SETTINGS)
    finally:
        logging.disable(logging.NOTSET)
    return table.sort_values("image_mask_label").loc[:, ~table.columns.str.startswith(("image_", "sample_"))]


def compare_features(features, table):
    """Return the mask of `features` that are close to those in MIRP's `table`."""
    return np.isclose(features.reshape(table.shape), table.to_numpy(float), rtol=1e-4, atol=1e-6, equal_nan=True)
