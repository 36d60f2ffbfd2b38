"""Seeded edge cases: ties, duplicates, offsets, extreme scales, and row counts near tile and block sizes."""

import numpy as np

ROW_COUNTS = 1, 2, 31, 32, 33, 63, 65, 255, 256, 257, 513, 700, 1025, 1100


def make_edge_case_input(seed, widths=(1, 2, 3, 5, 17, 33), max_rows=1100):
    """Return float64 points, an eps derived from one of their smallest distances, and min_samples."""
    rng = np.random.default_rng(seed)
    row_count, width = min(max_rows, rng.choice(ROW_COUNTS)), rng.choice(widths)
    distribution = rng.choice(["uniform", "blobs", "lattice", "duplicates", "heavy tails", "line"])
    if distribution == "uniform":
        X = rng.random((row_count, width))
    elif distribution == "blobs":
        X = rng.normal(size=(6, width))[rng.integers(6, size=row_count)] * 5 + rng.normal(size=(row_count, width))
    elif distribution == "lattice":
        X = rng.integers(max(2, int(row_count ** (1 / width)) + 2), size=(row_count, width)) * rng.choice([1, 0.1])
    elif distribution == "duplicates":
        X = rng.integers(5, size=(12, width))[rng.integers(12, size=row_count)] * 0.1
    elif distribution == "heavy tails":
        X = rng.standard_cauchy((row_count, width)) ** 3
    else:
        X = rng.random((row_count, 1)) * rng.normal(size=width)
    X = (X + rng.choice([0, 0, 1e3, 1e9])) * rng.choice([1, 1, 2.0**-30, 1e-100, 1e12, 1e100])
    if rng.random() < 0.2:
        X[rng.integers(row_count)] = 1e30
    min_samples = int(rng.choice([1, 2, 3, 5, 12, 80]))
    distances = np.sort(np.sqrt(((X - X[rng.integers(row_count)]) ** 2).sum(axis=1)))
    distances = distances[(distances > 1e-140) & (distances < 1e140)]
    eps = distances[min(len(distances) - 1, rng.integers(2 * min_samples))] if len(distances) else 1.0
    return X, float(eps * rng.choice([1, 1, 1, 0.7, 1.5, 30])), min_samples


def make_gaussian_clusters(seed, n=400, width=5):
    """Seven clusters, which have border and noise points at the eps that `choose_eps` returns."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(7, width))[rng.integers(7, size=n)] * 3 + rng.normal(size=(n, width))


def choose_eps(distances, k=5):
    """An eps at which about half the points have `k` neighbors, midway between two consecutive distances."""
    k_distances = np.sort(distances, axis=1)[:, k - 1]
    median = np.quantile(k_distances[np.isfinite(k_distances)], 0.5, method="lower")
    return float((median + distances[distances > median + 1e-7].min()) / 2)


def make_visits(row_count, kind="nanoseconds"):
    """Return integer coordinates, times and a `time_eps`. Many pairs are exactly `time_eps` apart, or just beyond.

    The dates are nanoseconds near 1.7e18, where float64 has a resolution of 256.
    """
    rng = np.random.default_rng(row_count)
    X = rng.integers(12, size=(row_count, 2)).astype(np.float64)
    steps = (rng.standard_normal(row_count) * row_count / 40).astype(np.int64)
    if kind == "floats":
        return X, steps * 0.125 + rng.integers(2, size=row_count) * 0.1, 0.25
    ticks = 1_700_000_000_000_000_001 + 50 * steps + rng.integers(2, size=row_count)
    return X, ticks.view("M8[ns]"), np.timedelta64(100, "ns")
