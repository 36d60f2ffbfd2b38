"""Near-duplicate embeddings. With min_samples=2, a cluster is a set of duplicates, and noise rows are unique."""

import matplotlib.pyplot as plt
import numpy as np

import gpudbscan

# Synthetic embeddings: 600 documents, and 150 lightly edited copies of the first 40.
rng = np.random.default_rng(0)
documents = rng.normal(size=(600, 12)) @ rng.normal(size=(12, 384))
duplicates = documents[rng.integers(40, size=150)] + rng.normal(scale=0.3, size=(150, 384))
embeddings = np.concatenate([documents, duplicates]).astype(np.float32)

result = gpudbscan.fit(embeddings, eps=0.02, min_samples=2, metric="cosine")

# Keep every row that has no duplicate, and the first row of each cluster.
keep_mask = result.noise_mask.copy()
keep_mask[np.unique(result.labels, return_index=True)[1]] = True
print(f"{result.n_clusters} sets of near-duplicates; keeping {keep_mask.sum()} of {len(embeddings)} rows")

figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(11, 4.8), layout="constrained")
gpudbscan.plot_k_distances(embeddings, 2, eps=result.eps, metric="cosine", ax=left_ax)
gpudbscan.plot(embeddings, result, ax=right_ax)
figure.savefig("near_duplicates.png")
