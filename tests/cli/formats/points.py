"""The points that the tests of binary formats cluster, and scikit-learn's answer for them."""

import numpy as np
from sklearn.cluster import DBSCAN

X = np.random.default_rng(0).uniform(0, 9, (300, 3))
OPTIONS = "--eps 1 --min-samples 4"


def compute_expected(points):
    """Return the labels and the kinds that OPTIONS must give."""
    model = DBSCAN(1, min_samples=4, algorithm="kd_tree").fit(np.asarray(points, float))
    kinds = np.where(model.labels_ < 0, "noise", "border")
    kinds[model.core_sample_indices_] = "core"
    return model.labels_.tolist(), kinds.tolist()


def compute_expected_with_skipped_rows(points, skipped_mask):
    labels, kinds = np.full(len(points), -1), np.full(len(points), "skipped")
    labels[~skipped_mask], kinds[~skipped_mask] = compute_expected(np.asarray(points)[~skipped_mask])
    return labels.tolist(), kinds.tolist()
