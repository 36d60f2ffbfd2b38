"""DBSCAN's three kinds of point, each with the circle of radius eps that decides its kind."""

import matplotlib.pyplot as plt
import numpy as np

import gpudbscan

EPS, MIN_SAMPLES = 1.0, 4
X = np.array(
    [
        *([0.0, 0.0], [0.6, 0.3], [0.1, 0.7], [-0.5, 0.3], [0.5, -0.5], [1.2, -0.1], [2.05, 0.2], [-1.3, 0.7]),
        *([5.0, 1.0], [5.6, 0.7], [5.4, 1.5], [4.8, 0.3], [5.9, 1.2], [6.7, 1.6]),
        *([3.2, 1.9], [6.6, -0.6]),
    ]
)

result = gpudbscan.fit(X, EPS, MIN_SAMPLES)

figure, ax = plt.subplots(figsize=(8, 5.2), layout="constrained")
gpudbscan.plot(X, result, ax=ax, names=["x", "y"])
for point in X[result.core_mask]:
    ax.add_patch(plt.Circle(point, EPS, color="gray", alpha=0.06, linewidth=0, zorder=0))

examples = [
    (9, "core", "at least 4 points within eps"),
    (6, "border", "fewer, but one is a core"),
    (14, "noise", "no core within eps"),
]
for row, kind, reason in examples:
    print(f"Row {row} is {kind}: {reason}. Its label is {result.labels[row]}.")
    ax.add_patch(plt.Circle(X[row], EPS, fill=False, linestyle="--", linewidth=0.8))
    text_position = (X[row, 0], 3.1 if kind == "noise" else -1.9)
    arrow_style = {"arrowstyle": "-", "color": "gray", "shrinkB": 5}
    ax.annotate(f"{kind}:\n{reason}", X[row], text_position, ha="center", arrowprops=arrow_style)
ax.set(xlim=(-2, 7.6), ylim=(-2.1, 3.8))
figure.savefig("core_border_noise.png")
