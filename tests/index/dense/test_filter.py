"""The product filter marks every pair within reach and few others, and accepts only pairs within the accept reach."""

import numpy as np
import pytest

from gpudbscan.devices import binaries
from gpudbscan.devices.cpu import CPU
from gpudbscan.devices.gpus import open_gpu
from gpudbscan.index.dense.filter_check import run_filter, satisfies_filter_error_bound
from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.scheduling import NO_REACH, PANEL_RADIUS, Batch
from gpudbscan.kernels.runtime import cuda_launch


@pytest.fixture(
    params=[("cpu", None), ("emulated", 0), ("emulated", 1), pytest.param(("gpu", None), marks=pytest.mark.gpu)],
    ids=["cpu", "emulated-sm_90", "emulated-sm_75", "gpu"],
)
def filter_device(request):
    kind, ordinal = request.param
    if kind != "cpu":
        request.getfixturevalue(f"{kind}_device")
    with (CPU if kind == "cpu" else open_gpu(ordinal)).activate() as device:
        yield device


def compute_squared_distances(rows):
    squared_norms = (rows * rows).sum(axis=1)
    return squared_norms + squared_norms[:, None] - 2 * (rows @ rows.T)


def make_rounded_pairs(direction):
    """Return pairs of rows whose distance float16 changes by `14 * direction`, and each pair's squared distance."""
    rows, indices = np.zeros((256, 16), np.int64), np.arange(256)
    values = np.tile([16_384 + 7 * direction, 24_576 - 7 * direction], 128)
    rows[indices, indices // 16] = 16 * (indices // 2) + values
    return rows, np.full(256, (8192 - 14 * direction) ** 2)


def marks_pairs_rounded_apart(device):
    rows, reach = make_rounded_pairs(direction=1)
    return run_filter(device, rows, reach, reach).candidates[compute_squared_distances(rows) <= reach[:, None]].all()


def accepts_pairs_rounded_together(device):
    rows, reach = make_rounded_pairs(direction=-1)
    return run_filter(device, rows, reach, reach - 3).accepted[compute_squared_distances(rows) >= reach[:, None]].any()


@pytest.mark.parametrize(("row_count", "depth"), [(256, 16), (256, 48), (768, 32), (768, 80), (256, 208)])
def test_filter_separates_pairs_at_the_reach(filter_device, row_count, depth):
    rng = np.random.default_rng(depth)
    rows = rng.standard_normal((row_count, depth)) + 2 * rng.standard_normal(depth)
    lengths = PANEL_RADIUS * rng.uniform(0.5, 1, (row_count, 1))
    rows = (rows / np.linalg.norm(rows, axis=1)[:, None] * lengths).astype(np.int64)
    distances = compute_squared_distances(rows)
    reach = distances[np.arange(row_count), rng.integers(row_count, size=row_count)]  # so each row has a tie
    reach[::7], reach[1::50], reach[2::50] = NO_REACH, 0, 2**33 - 1
    result = run_filter(filter_device, rows, reach, accept_reach=reach - 3)
    radii, sum_error = np.sqrt(reach.clip(0))[:, None], 2 * PANEL_RADIUS**2 / 4096
    assert result.candidates[distances <= reach[:, None]].all()
    assert not result.candidates[distances > (radii + 64) ** 2 * 1.001 + sum_error].any()
    assert not result.candidates[reach < 0].any()
    assert not result.accepted[distances >= reach[:, None]].any()
    assert result.accepted[distances < (radii - 64).clip(0) ** 2 * 0.999 - 2 * sum_error].all()


def test_filter_allows_for_the_rounding_of_its_inputs(filter_device):
    assert marks_pairs_rounded_apart(filter_device)
    assert not accepts_pairs_rounded_together(filter_device)


def test_filter_allows_for_the_error_of_its_sums(filter_device):
    assert satisfies_filter_error_bound(filter_device)


def test_emulated_filter_fails_with_a_smaller_bound_on_the_sums(emulated_device, monkeypatch):
    get_proven_slack = cuda_launch.get_summation_slack
    monkeypatch.setattr(cuda_launch, "get_summation_slack", lambda depth: get_proven_slack(depth) / 16)
    with open_gpu(0).activate() as device:
        assert not satisfies_filter_error_bound(device)


def test_emulated_filter_fails_with_a_smaller_bound_on_the_inputs(emulated_device):
    source = binaries.FILTER_SOURCE_PATH.read_text().replace("ROUNDING = 32.0f", "ROUNDING = 2.0f")
    emulated_device.edit = lambda name, ptx: binaries.compile_cuda(source, 80).decode()
    with open_gpu(0).activate() as device:
        assert not marks_pairs_rounded_apart(device)
        assert accepts_pairs_rounded_together(device)


def test_panel_offsets_have_64_bits(device):
    """The panel is over 4 GiB, of which only the last pages are touched."""
    xp, depth, block_count = device.xp, 512, 16_400
    panel, squared_norms = xp.zeros(block_count * 256 * depth, np.int16), xp.zeros(block_count * 256, np.int32)
    panel[-1], squared_norms[-1] = 30_000, 30_000**2  # the last point is far from the rest
    device.finish_panel(panel[-256 * depth :], squared_norms[-256:], depth)
    batch = Batch(
        first_block=block_count - 1,
        first_turn=0,
        turn_count=1,
        pair_count=xp.ones(1, np.int64),
        pairs=xp.array([block_count - 1, block_count - 1, 0], np.int32),
        target_blocks=None,
        occupancy=xp.zeros(64, np.uint32),
        candidates=xp.zeros(2048, np.uint32),
        accepted=None,
    )
    panels = Panels(
        depth=depth,
        queries=panel,
        targets=panel,
        query_squared_norms=squared_norms,
        target_squared_norms=squared_norms,
        reach=xp.zeros(block_count * 256, np.int64),
        accepts=False,
        accept_reach=None,
    )
    device.mark_candidates(batch, 1, panels)
    assert sum(word.bit_count() for word in batch.candidates.tolist()) == 255 * 255 + 1
