"""Clusters of very different densities. No eps separates them all, and HDBSCAN does, from the same hierarchy."""

import matplotlib.pyplot as plt
import numpy as np

import gpudbscan

rng = np.random.default_rng(0)
centers, spreads = [(0, 0), (0.8, 0), (5, 3), (-5, 4)], [0.1, 0.1, 0.7, 1.3]
X = np.vstack([rng.normal(center, spread, (400, 2)) for center, spread in zip(centers, spreads, strict=True)])

hierarchy = gpudbscan.build_hierarchy(X, min_samples=10)
results = {f"DBSCAN, eps {eps}": hierarchy.extract_dbscan(eps) for eps in (0.1, 0.7)}
results["HDBSCAN"] = hierarchy.extract_hdbscan(min_cluster_size=50)

figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
for ax, (name, result) in zip(axes.flat, results.items(), strict=False):
    print(f"{name}: {result.n_clusters} clusters, {result.noise_mask.sum()} noise")
    gpudbscan.plot(X, result, ax=ax).set_title(name)
gpudbscan.plot_condensed_tree(results["HDBSCAN"], ax=axes[1, 1])
figure.savefig("varied_density.png")
