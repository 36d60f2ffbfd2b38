"""The harness's input (a case, with its implementations) and its output (a record, with their timings)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

Call = Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Implementation:
    """One program on one input. `prepare(**arguments)` is not timed, and the call that it returns is."""

    name: str
    prepare: Callable[..., Call]
    arguments: dict[str, Any]  # X, other arrays, and JSON-serializable values
    peer: str | None = None  # a key of peers.MODULES; None runs under this interpreter
    warms_up_on_all_rows: bool = True  # False where a few rows are enough, since nothing is compiled
    measure_memory: bool = True  # False where the work happens in a subprocess of the worker


@dataclass(frozen=True)
class Target:
    """At least `ratio` times the speed of `baseline` (by default the fastest one), or at most `seconds`."""

    ratio: float | None = None
    baseline: str | None = None
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class BenchmarkCase:
    """One row of a table."""

    table: str
    name: str
    candidate: Implementation  # gpudbscan
    baselines: list[Implementation]
    references: list[Implementation]  # the candidate's output must equal that of the first one that finishes
    verified: Implementation | None = None  # if set, the references check its output in place of the candidate's
    expected_counts: tuple[int, int] | None = None  # clusters and noise points
    target: Target = field(default_factory=Target)
    returns_labels: bool = True
    compares_baselines: bool = True  # the baselines should give the same output, so report where they do not
    in_mean: bool = True  # whether the table's geometric mean includes it
    tenth_scale: Implementation | None = None  # the candidate on a tenth of the points


@dataclass
class Timing:
    """The measurement of one implementation. If `seconds` is None, `failure` has the cause."""

    name: str
    seconds: float | None = None
    repeats: int = 0
    peak_bytes: int | None = None
    failure: str | None = None
    timeout_seconds: float | None = None  # set if one call exceeded the time limit
    note: str | None = None


@dataclass(kw_only=True)
class Record:
    """The result of a case."""

    table: str
    name: str
    shape: tuple[int, int]
    checks: str  # what the candidate's output was verified against
    candidate: Timing
    baselines: list[Timing] = field(default_factory=list)
    counts: tuple[int, int] | None = None  # clusters and noise points
    target: Target = field(default_factory=Target)
    in_mean: bool = True
    tenth_scale: Timing | None = None

    def get_fastest_baseline(self, name: str | None = None) -> Timing | None:
        """The fastest baseline, among those called `name` if it is given. One that timed out ranks last."""
        named = [timing for timing in self.baselines if name in (None, timing.name)]
        measured = [timing for timing in named if timing.seconds or timing.timeout_seconds]
        return min(measured, key=lambda timing: timing.seconds or float("inf"), default=None)

    def compute_speedup(self, name: str | None = None) -> float | None:
        """The time of `get_fastest_baseline(name)` over the candidate's; a lower bound if that baseline timed out."""
        baseline = self.get_fastest_baseline(name)
        baseline_seconds = baseline and (baseline.seconds or baseline.timeout_seconds)
        return baseline_seconds / self.candidate.seconds if baseline_seconds and self.candidate.seconds else None

    def is_lower_bound(self, name: str | None = None) -> bool:
        baseline = self.get_fastest_baseline(name)
        return baseline is not None and baseline.seconds is None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "candidate": Timing(**fields["candidate"]),
            "baselines": [Timing(**baseline) for baseline in fields["baselines"]],
            "target": Target(**fields["target"]),
            "tenth_scale": fields["tenth_scale"] and Timing(**fields["tenth_scale"]),
            "shape": tuple(fields["shape"]),
            "counts": fields["counts"] and tuple(fields["counts"]),
        }
        return cls(**fields | nested)
