"""Hot spots among GPS positions, with eps in meters. The positions are synthetic, around five sites in Paris."""

import matplotlib.pyplot as plt
import numpy as np

import gpudbscan

CENTERS = [(48.8584, 2.2945), (48.8606, 2.3376), (48.8809, 2.3553), (48.8443, 2.3744), (48.8738, 2.2950)]
POINT_COUNTS = [400, 300, 250, 150, 100]

rng = np.random.default_rng(0)
hot_spots = [
    rng.normal(center, (0.0012, 0.0018), (count, 2)) for center, count in zip(CENTERS, POINT_COUNTS, strict=True)
]
background = rng.uniform((48.83, 2.27), (48.89, 2.40), (600, 2))
positions = np.concatenate([*hot_spots, background])  # latitude and longitude, in degrees

result = gpudbscan.fit(positions, eps="120 m", min_samples=15, metric="geographic")

figure, ax = plt.subplots(figsize=(7.5, 5.8), layout="constrained")
gpudbscan.plot(positions, result, ax=ax)
for cluster in np.argsort(-result.sizes):
    latitude, longitude = positions[result.labels == cluster].mean(axis=0)
    print(f"{result.sizes[cluster]} positions around {latitude:.3f} N, {longitude:.3f} E")
    ax.annotate(result.sizes[cluster], (longitude, latitude), (22, 10), textcoords="offset points", weight="bold")
figure.savefig("gps_hot_spots.png")
