"""k-means has linear boundaries and assigns every point. DBSCAN finds clusters of any shape, and labels noise."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

import gpudbscan

blobs, blob_labels = make_blobs(600, centers=[(-3, 0), (0, 0), (3, 0)], cluster_std=0.3, random_state=0)
shapes = {
    "rings": (*make_circles(600, noise=0.04, factor=0.45, random_state=0), 0.12),
    "moons": (*make_moons(600, noise=0.05, random_state=0), 0.12),
    "streaks": (blobs @ [[0.3, 0], [0.9, 1.2]], blob_labels, 0.17),
}
rng = np.random.default_rng(0)
scores = {"k-means": [], "DBSCAN": []}

figure, axes = plt.subplots(2, 3, figsize=(9, 5), layout="constrained")
for column, (name, (shape, true_labels, eps)) in zip(axes.T, shapes.items(), strict=True):
    X = np.concatenate([shape, rng.uniform(shape.min(axis=0), shape.max(axis=0), (30, 2))])
    predictions = {
        "k-means": KMeans(len(set(true_labels)), random_state=0).fit_predict(X),
        "DBSCAN": gpudbscan.fit(X, eps, min_samples=6).labels,
    }
    for ax, (method, labels) in zip(column, predictions.items(), strict=True):
        scores[method].append(f"{name} {adjusted_rand_score(true_labels, labels[: len(true_labels)]):z.2f}")
        ax.scatter(*X.T, s=6, color=[f"C{label}" if label >= 0 else "darkgray" for label in labels])
        ax.set(title=f"{method} on {name}", xticks=[], yticks=[])
figure.savefig("kmeans_vs_dbscan.png")

for method, method_scores in scores.items():
    print(f"Adjusted Rand index of {method}: {', '.join(method_scores)}")
