"""Draw a seeded combination of options and input, with distances that are computed pair by pair."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from tests import reference

# A case draws one value from each. Those that select a kernel variant can be narrowed to save compiling.
CHOICES = {
    "metric": ["euclidean", "manhattan", "seuclidean", "cosine", "geographic", "jaccard"],
    "dtype": ["float64", "float64", "float32", "int32", ">f8"],
    "distribution": ["blobs", "lattice", "duplicates", "nested scales", "outliers"],
    "row_count": [1, 2, 3, 9, 33, 65, 100, 150],
    "width": [1, 2, 3, 5, 20],
    "time_kind": [None, None, None, None, "dates", "integers", "floats"],
    "has_boxsize": [False, True],
    "has_groups": [False, True],
    "has_weights": [False, False, True],
}
QUERY_COUNT = 20
EARTH_RADIUS_METERS = 6_371_008.8
# The reference rounds differently under these metrics, so it matches to this absolute error, and a relative 1e-9.
ABSOLUTE_TOLERANCES = {"cosine": 1e-14, "geographic": 1e-7}


def make_points(rng, row_count, width, distribution):
    shape = row_count, width
    if distribution == "lattice":
        X = np.zeros(shape)
        axes = rng.permutation(width)[:3]
        X[:, axes] = rng.integers(int(row_count ** (1 / len(axes))) + 2, size=(row_count, len(axes)))
        return X * rng.choice([1, 0.1])
    if distribution == "duplicates":
        return rng.integers(-2, 4, size=(12, width))[rng.integers(12, size=row_count)] * rng.choice([1, 0.1])
    scales = 10.0 ** -rng.integers(9, size=(row_count, 1)) if distribution == "nested scales" else 1
    X = rng.normal(size=(4, width))[rng.integers(4, size=row_count)] * 4 + rng.normal(size=shape) * scales
    if distribution == "outliers":
        X[rng.integers(row_count, size=3)] *= rng.choice([1e4, 1e7])
    return X


def adapt_points(rng, X, metric, dtype):
    """Move `X` into the metric's domain: for latitude and longitude, beside the date line or a pole."""
    if metric == "geographic":
        X = X * rng.choice([1, 1e-3]) + [rng.choice([0, 50, 89.5]), rng.choice([0, 180])]
        X = np.column_stack([X[:, 0].clip(-90, 90), (X[:, 1] + 180) % 360 - 180])
    elif metric == "jaccard":
        X = np.greater(X, np.median(X))
    return X.astype(dtype)


def change_layout(rng, X):
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    reversed_rows = X[::-1].copy()[::-1]
    X = (X.copy(), np.array(X, order="F"), strided, reversed_rows)[rng.integers(4)]
    X.flags.writeable = False
    return X


def make_times(rng, row_count, kind):
    """Return the times and `time_eps`. Many pairs are exactly `time_eps` apart."""
    steps, step_eps = rng.integers(rng.choice([1, 4, 12]), size=row_count), int(rng.choice([0, 1, 2, 50]))
    steps[rng.integers(row_count, size=rng.integers(3))] = 10**12
    if kind == "dates":
        return (1_700_000_000_000_000_001 + 50 * steps).view("M8[ns]"), np.timedelta64(50 * step_eps, "ns")
    return (steps - 2**60, step_eps) if kind == "integers" else (steps * 0.1, step_eps * 0.1)


def convert_to_unit_vectors(X, metric):
    if metric == "geographic":
        latitudes, longitudes = np.radians(X).T
        ring_radii = np.cos(latitudes)
        return np.column_stack([ring_radii * np.cos(longitudes), ring_radii * np.sin(longitudes), np.sin(latitudes)])
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    return X / np.where(norms > 0, norms, 1)


def measure_distances(A, B, metric, boxsize=None, metric_params=None):
    """The distances from each row of `A` to each of `B`; squared under euclidean and seuclidean."""
    if metric == "jaccard":
        return cdist(A != 0, B != 0, metric)
    if metric in ("cosine", "geographic"):
        squares = reference.compute_squared_distances(*(convert_to_unit_vectors(X, metric) for X in (A, B)))
        if metric == "cosine":
            return np.where(A.any(axis=1)[:, None] & B.any(axis=1), squares / 2, 1.0)
        return 2 * EARTH_RADIUS_METERS * np.arcsin(np.minimum(np.sqrt(squares) / 2, 1))
    sums = np.zeros((len(A), len(B)))
    for column in range(A.shape[1]):
        gaps = np.abs(A[:, column, None] - B[:, column])
        if boxsize is not None and boxsize[column]:
            gaps = np.minimum(gaps, boxsize[column] - gaps)
        terms = gaps if metric == "manhattan" else gaps * gaps
        sums += terms / metric_params["V"][column] if metric_params else terms
    return sums


@dataclass(kw_only=True)
class Case:
    """`points`, `groups` and `times` hold the rows of X, and then the queries of `predict`."""

    seed: int
    points: np.ndarray
    groups: np.ndarray | None
    times: np.ndarray | None
    time_eps: object
    metric_options: dict
    cluster_options: dict
    sample_weight: np.ndarray | None
    min_samples: int
    backend: dict

    @property
    def metric(self):
        return self.metric_options["metric"]

    @property
    def row_count(self):
        return len(self.points) - QUERY_COUNT

    @cached_property
    def X(self):
        return change_layout(np.random.default_rng(self.seed), self.points[: self.row_count])

    def select_columns(self, rows):
        columns = {"groups": self.groups, "times": self.times}
        return {name: values[rows] for name, values in columns.items() if values is not None}

    @property
    def neighbor_options(self):
        time_options = {} if self.times is None else {"time_eps": self.time_eps}
        return self.metric_options | self.select_columns(slice(self.row_count)) | time_options | self.backend

    @property
    def fit_options(self):
        return self.neighbor_options | self.cluster_options | {"sample_weight": self.sample_weight}

    @cached_property
    def wrapped_points(self):
        points = self.points.astype(np.float64)
        if (boxsize := self.metric_options.get("boxsize")) is not None:
            points[:, boxsize > 0] %= boxsize[boxsize > 0]
        return points

    @cached_property
    def reduced_distances(self):
        """From every point to the rows of X; infinity between groups, and beyond `time_eps`."""
        reduced = measure_distances(self.wrapped_points, self.wrapped_points, **self.metric_options)
        np.fill_diagonal(reduced, 0)
        if self.groups is not None:
            reduced[self.groups[:, None] != self.groups] = np.inf
        if self.times is not None:
            reduced[~reference.compute_time_adjacency(self.times, self.time_eps)] = np.inf
        return reduced[:, : self.row_count]

    @cached_property
    def distances(self):
        """The least eps at which each pair are neighbors."""
        squares = self.reduced_distances
        if self.metric not in ("euclidean", "seuclidean"):
            return squares
        distances = np.sqrt(squares)
        distances = np.where(distances * distances < squares, np.nextafter(distances, np.inf), distances)
        lower = np.where(distances < np.inf, np.nextafter(distances, 0), np.inf)
        return np.where(lower * lower >= squares, lower, distances)

    def choose_eps(self, rank):
        """A point's distance to about its `rank`-th neighbor; just above it where the reference is not exact."""
        distances = np.sort(self.distances[np.random.default_rng(self.seed).integers(self.row_count)])
        tolerance = ABSOLUTE_TOLERANCES.get(self.metric, 0)
        distances = distances[(distances > 100 * tolerance) & (distances < np.inf)]
        eps = float(distances[min(rank, len(distances) - 1)]) if len(distances) else 0.5
        while tolerance and np.isclose(self.distances, eps, rtol=1e-7, atol=tolerance).any():
            eps *= 1.01
        return eps

    @cached_property
    def eps(self):
        return self.choose_eps(self.seed % (2 * self.min_samples))

    def assert_distances_equal(self, actual, expected):
        tolerance = ABSOLUTE_TOLERANCES.get(self.metric, 0)
        np.testing.assert_allclose(actual, expected, rtol=1e-7 if tolerance else 0, atol=tolerance)


def make_case(seed, backend, **narrowed_choices):
    rng = np.random.default_rng(seed)
    drawn = {name: values[rng.integers(len(values))] for name, values in (CHOICES | narrowed_choices).items()}
    metric, row_count = drawn["metric"], drawn["row_count"]
    width, point_count = 2 if metric == "geographic" else drawn["width"], row_count + QUERY_COUNT
    points = make_points(rng, point_count, width, drawn["distribution"])
    metric_options = {"metric": metric}
    if metric == "seuclidean":
        metric_options["metric_params"] = {"V": rng.choice([0.3, 1, 4, 9], width)}
    if metric in ("euclidean", "manhattan") and drawn["has_boxsize"]:
        metric_options["boxsize"] = rng.permutation([4.0, *rng.choice([0, 4, 16], width - 1)])
    group_keys = (np.array(["b", "a", "c"]), np.array([7, -(2**40)]), np.arange(30.0))[rng.integers(3)]
    times, time_eps = make_times(rng, point_count, drawn["time_kind"]) if drawn["time_kind"] else (None, None)
    min_cluster_size = int(rng.choice([1, 1, 3, 8]))
    return Case(
        seed=seed,
        points=adapt_points(rng, points, metric, drawn["dtype"]),
        groups=rng.choice(group_keys, point_count) if drawn["has_groups"] else None,
        times=times,
        time_eps=time_eps,
        metric_options=metric_options,
        cluster_options={
            "border": str(rng.choice(["first", "nearest", "noise"])),
            "min_cluster_size": min_cluster_size,
            "max_cluster_size": min_cluster_size + int(rng.integers(row_count)) if rng.random() < 0.3 else None,
        },
        sample_weight=rng.choice([-1, 0, 0.5, 1, 1, 2.25], row_count) if drawn["has_weights"] else None,
        min_samples=int(rng.choice([1, 2, 3, 5, 12])),
        backend=backend | {"algorithm": "auto"} if metric == "jaccard" else backend,  # it has no tree
    )
