"""Two moons, clustered by gpudbscan and by scikit-learn. The labels are the same, element for element."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_moons

import gpudbscan

X, _ = make_moons(300, noise=0.07, random_state=0)

result = gpudbscan.fit(X, eps=0.2, min_samples=5)
sklearn_labels = DBSCAN(eps=0.2, min_samples=5).fit_predict(X)

print(result)
print("Same labels as scikit-learn:", np.array_equal(result.labels, sklearn_labels))

figure, axes = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
for ax, name, labels in zip(axes, ["gpudbscan", "scikit-learn"], [result.labels, sklearn_labels], strict=True):
    ax.scatter(*X.T, s=16, color=[f"C{label}" if label >= 0 else "gray" for label in labels])
    ax.set(title=name, aspect="equal")
figure.savefig("two_moons.png")
