"""Seeded generators of points, and a choice of eps that suits any of them."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics.pairwise import haversine_distances
from sklearn.preprocessing import normalize

SAMPLE_SIZE = 32  # rows whose k-distances are computed
DUPLICATE_MAX_DISTANCE = 1e-14  # a smaller distance is rounding error
CITY_CENTER = 40.7, -74.0
START_TIME = np.datetime64("2024-01-01", "ns")


def generate_moons(row_count: int, noise: float = 0.05, seed: int = 0) -> np.ndarray:
    return make_moons(row_count, noise=noise, random_state=seed)[0]


def generate_blobs(
    row_count: int, column_count: int, centers: int = 20, half_width: float = 10, seed: int = 0
) -> np.ndarray:
    box = -half_width, half_width
    return make_blobs(row_count, column_count, centers=centers, center_box=box, random_state=seed)[0]


def generate_uniform(row_count: int, column_count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((row_count, column_count))


def generate_gps_tracks(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Degrees and dates of a month in a city: trips of 50 fixes 30 s apart, which drive for 15 and then stay."""
    rng, (trips, steps) = np.random.default_rng(0), np.divmod(np.arange(row_count), 50)
    trip_count = trips[-1] + 1
    stops = rng.normal(CITY_CENTER, 0.1 * (row_count / 1e6) ** 0.5, (trip_count // 2 + 1, 2))
    destinations, velocities = rng.choice(stops, trip_count), rng.normal(0, 0.002, (trip_count, 2))
    X = destinations[trips] + velocities[trips] * (15 - steps).clip(0)[:, None] + rng.normal(0, 1e-4, (row_count, 2))
    seconds = rng.integers(30 * 86_400, size=trip_count)[trips] + 30 * steps
    return X, START_TIME + seconds.astype("m8[s]")


def generate_visits_to_one_place(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Degrees within about 10 m of one point, and dates in random order. A million rows span a year."""
    rng = np.random.default_rng(0)
    nanoseconds = rng.integers(row_count * 365 * 86_400 * 1000, size=row_count)
    return rng.normal(CITY_CENTER, 1e-4, (row_count, 2)), START_TIME + nanoseconds.astype("m8[ns]")


def generate_gaussian(row_count: int, column_count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((row_count, column_count), np.float32)


def generate_embeddings(row_count: int, center_count: int, column_count: int = 384) -> np.ndarray:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((center_count, column_count), np.float32)[rng.permutation(row_count) % center_count]
    X += 0.2 * rng.standard_normal(X.shape, np.float32)
    return X


def generate_tf_idf(row_count: int, vocabulary_size: int = 10**6, word_count: int = 60) -> Any:
    """Documents of Zipf-distributed words: about ten of each original, with a tenth of the words replaced."""
    rng = np.random.default_rng(0)
    originals, replacements = (
        rng.zipf(1.1, (rows, word_count)) % vocabulary_size for rows in (row_count // 10 + 1, row_count)
    )
    word_ids = np.where(
        rng.random((row_count, word_count)) < 0.1, replacements, originals[rng.integers(len(originals), size=row_count)]
    )
    coordinates = np.arange(row_count, dtype=np.int32).repeat(word_count), word_ids.ravel().astype(np.int32)
    X = sparse.csr_array((np.ones(word_ids.size), coordinates), shape=(row_count, vocabulary_size))
    X.data *= 1 + np.log(row_count / np.bincount(X.indices)[X.indices])
    return normalize(X)


def generate_varied_density(row_count: int, column_count: int, seed: int) -> np.ndarray:
    """Thirty clusters, whose widths span a factor of a hundred."""
    rng = np.random.default_rng(seed)
    centers, widths = rng.uniform(-10, 10, (30, column_count)), np.geomspace(0.02, 2, 30)
    cluster_ids = rng.integers(30, size=row_count)
    return centers[cluster_ids] + widths[cluster_ids, None] * rng.standard_normal((row_count, column_count))


def generate_thin_manifold(row_count: int, column_count: int, seed: int) -> np.ndarray:
    """A winding curve in two dimensions, and a folded sheet in more."""
    rng = np.random.default_rng(seed)
    rank = 1 if column_count <= 2 else 2
    frequencies, phases = rng.normal(0, 6, (rank, column_count)), rng.uniform(0, 2 * np.pi, column_count)
    return np.sin(rng.random((row_count, rank)) @ frequencies + phases) + rng.normal(0, 1e-4, (row_count, column_count))


def generate_heavy_tails(row_count: int, column_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_t(1.5, (row_count, column_count))


def generate_integer_grid(row_count: int, column_count: int, seed: int) -> np.ndarray:
    """About one point to a lattice site in few dimensions, so that there are many ties and duplicates."""
    side = max(round(row_count ** (1 / column_count)), 3)
    return np.random.default_rng(seed).integers(1, side + 1, (row_count, column_count)).astype(np.float64)


def choose_eps(
    X: np.ndarray, min_samples: int, core_fraction: float, metric: str = "euclidean", **options: Any
) -> float:
    """An eps that makes about `core_fraction` of the points cores. It is never zero, and slightly exceeds any tie."""
    points, k = X if X.dtype == bool else X.astype(np.float64), min(max(min_samples, 2), len(X)) - 1
    k_distances = []
    for sample_row in np.random.default_rng(0).integers(len(X), size=(SAMPLE_SIZE, 1)):
        if metric == "haversine":
            distances = haversine_distances(points[sample_row], points)[0]
        else:
            scipy_metric = "cityblock" if metric == "manhattan" else metric
            distances = cdist(points[sample_row], points, scipy_metric, **options)[0]
        nearest_distinct = distances[distances > DUPLICATE_MAX_DISTANCE].min(initial=1.0)
        k_distances.append(max(np.partition(distances, k)[k], nearest_distinct / 2))
    return float(np.quantile(k_distances, core_fraction)) * 1.0001
