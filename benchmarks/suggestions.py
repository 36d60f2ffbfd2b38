"""Evaluate `suggest_eps` on labeled points: `python -m benchmarks.suggestions --seed 1 chameleon-t4.npz`.

A set's score is the adjusted Rand index of the suggestion's labels, as a fraction of the best of 80 values of eps.
Files contain the points as `X` and their labels as `y`. The constants in `gpudbscan.algorithms.stability` were tuned on
other sets.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

import gpudbscan

ROW_COUNTS = 500, 3000, 30_000


def generate_labeled_sets(seed: int, paths: list[Path]) -> Iterator[tuple[Any, ...]]:
    """Yield a name, the points and their labels."""
    rng = np.random.default_rng(seed)
    for row_count, noise in product(ROW_COUNTS, (0.03, 0.05, 0.07)):
        yield (
            f"moons n={row_count} noise={noise}",
            *make_moons(row_count, noise=noise, random_state=rng.integers(2**31)),
        )
        circles = make_circles(row_count, noise=noise, factor=0.4, random_state=rng.integers(2**31))
        yield f"circles n={row_count} noise={noise}", *circles
    for row_count, column_count, noise_fraction in product(ROW_COUNTS, (2, 3, 8, 20, 50), (0.03, 0.15)):
        X, y = make_blobs(
            row_count, column_count, centers=rng.integers(3, 10), center_box=(-25, 25), random_state=rng.integers(2**31)
        )
        noise_points = rng.uniform(X.min(axis=0), X.max(axis=0), (int(noise_fraction * row_count), column_count))
        yield (
            f"blobs n={row_count} d={column_count} noise={noise_fraction}",
            np.vstack([X, noise_points]),
            np.append(y, [-1] * len(noise_points)),
        )
    for path in paths:
        with np.load(path) as file:
            yield path.stem, file["X"], file["y"]


def score_suggestion(X: np.ndarray, true_labels: np.ndarray, min_samples: int) -> float:
    k_distances = gpudbscan.k_distances(X, min_samples)
    eps_values = [
        gpudbscan.suggest_eps(X, min_samples),
        *np.geomspace(np.quantile(k_distances, 0.02), 3 * k_distances.max(), 80),
    ]
    rand_indices = [
        adjusted_rand_score(true_labels, result.labels) for result in gpudbscan.sweep(X, eps_values, min_samples)
    ]
    return rand_indices[0] / max(rand_indices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--min-samples", type=int, nargs="+", default=[5, 10])
    args = parser.parse_args()
    cases = product(generate_labeled_sets(args.seed, args.paths), args.min_samples)
    scores = sorted(
        (score_suggestion(X, true_labels, k), f"{name} min_samples={k}") for (name, X, true_labels), k in cases
    )
    for score, name in scores:
        print(f"{score:.3f}  {name}")
    print(f"{len(scores)} sets: median {scores[len(scores) // 2][0]:.3f}, worst {scores[0][0]:.3f}")


if __name__ == "__main__":
    main()
