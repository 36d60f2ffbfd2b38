"""The inputs and the two kinds of case that all feature benchmarks use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import calls, inputs, peers
from benchmarks.cases import BenchmarkCase, Implementation, Target

MIN_SAMPLES = 10
CORE_FRACTION = 0.8  # leaves cores, borders and noise, as a well-chosen eps does
MIN_ROWS = 200

CaseGroups = Iterator[list[BenchmarkCase]]


@dataclass(frozen=True)
class FeatureConfig:
    scale: float
    device: str

    def scale_row_count(self, row_count: int) -> int:
        return max(round(row_count * self.scale), MIN_ROWS)

    def generate_input(self, row_count: int = 10**6, column_count: int = 3) -> tuple[np.ndarray, dict[str, Any]]:
        X = inputs.generate_blobs(self.scale_row_count(row_count), column_count)
        return X, choose_options(X)

    def make_implementation(self, prepare: Any, X: Any, label: str = "gpudbscan", /, **options: Any) -> Implementation:
        return Implementation(label, prepare, {"X": X, "device": self.device, **options})

    def make_fit(self, X: Any, label: str = "gpudbscan", /, **options: Any) -> Implementation:
        return self.make_implementation(calls.prepare_fit, X, label, **options)


def choose_options(X: np.ndarray, core_fraction: float = CORE_FRACTION) -> dict[str, Any]:
    return {"eps": inputs.choose_eps(X, MIN_SAMPLES, core_fraction), "min_samples": MIN_SAMPLES}


def make_references(X: Any, **options: Any) -> list[Implementation]:
    return [peers.make_cpu_baselines(X, **options)[1]]


def make_peer_case(
    name: str, candidate: Implementation, baselines: list[Implementation], ratio: float, **fields: Any
) -> BenchmarkCase:
    """Unless `references` is given, the first baseline is the reference."""
    fields.setdefault("references", baselines[:1])
    return BenchmarkCase(
        table="Features beside other libraries",
        name=name,
        candidate=candidate,
        baselines=baselines,
        target=Target(ratio),
        in_mean=False,
        **fields,
    )


def make_internal_case(
    name: str, candidate: Implementation, baselines: list[Implementation], ratio: float | None, **fields: Any
) -> BenchmarkCase:
    """A case whose baselines are other calls of gpudbscan."""
    fields.setdefault("compares_baselines", False)
    fields.setdefault("references", [])
    return BenchmarkCase(
        table="Features beside our own fit",
        name=name,
        candidate=candidate,
        baselines=baselines,
        target=Target(ratio),
        in_mean=False,
        **fields,
    )
