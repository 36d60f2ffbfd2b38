"""`gpudbscan demo`: cluster two generated moons in uniform noise, with the required dependencies alone."""

import argparse
import math
import time

import numpy as np

import gpudbscan
from gpudbscan.cli.messages import InputError
from gpudbscan.cli.plot_files import check_plot, write_plot

MIN_POINT_COUNT = 1000  # with fewer, each moon splits into several clusters at any eps
MOON_STANDARD_DEVIATION = 0.05  # of the points around each arc
NOISE_FRACTION = 0.01
MIN_SAMPLES = 20


def run_demo(args: argparse.Namespace) -> int:
    if args.points < MIN_POINT_COUNT:
        raise InputError(f"--points must be at least {MIN_POINT_COUNT}, not {args.points}")
    if args.plot:
        check_plot(args.plot)
    X = _make_moons_in_noise(args.points)
    # This keeps the expected neighbor count constant, so the clusters are similar for every --points.
    eps = float(f"{6 / math.sqrt(args.points):.2g}")
    print(f"Clustering {args.points:,} points: two moons in uniform noise.", flush=True)

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = gpudbscan.fit(X, eps, MIN_SAMPLES, min_cluster_size=args.points // 100, device=args.device)
        seconds.append(time.perf_counter() - start)
    first_seconds, second_seconds = seconds

    noise_count = int(result.noise_mask.sum())
    print(f"  settings  eps {eps}, min_samples {MIN_SAMPLES}, min_cluster_size {args.points // 100}")
    print(f"  clusters  {result.n_clusters:,}")
    print(f"  noise     {noise_count:,} points ({noise_count / args.points:.1%})")
    print(f"  device    {result.plan.device}, {result.plan.engine} engine")
    print(f"  fit       {second_seconds:.3f} s")
    startup_seconds = max(first_seconds - second_seconds, 0)
    print(f"  start-up  {startup_seconds:.3f} s more in the first fit, to compile kernels or load cached ones")
    if args.plot:
        write_plot(args.plot, lambda ax: gpudbscan.plot(X, result, ax=ax, names=["x", "y"]))
        print(f"  plot      {args.plot}")
    return 0


def _make_moons_in_noise(point_count: int) -> np.ndarray:
    from sklearn.datasets import make_moons

    noise_count = round(point_count * NOISE_FRACTION)
    moons, _ = make_moons(point_count - noise_count, noise=MOON_STANDARD_DEVIATION, random_state=0)
    return np.concatenate([moons, np.random.default_rng(0).uniform((-1.4, -0.9), (2.4, 1.4), (noise_count, 2))])
