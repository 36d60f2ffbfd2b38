import numpy as np
import pytest

import gpudbscan

LINE = np.array([0, 1, 2, 3, 10, 11, 12, 50.0])[:, None]


def test_each_point_is_exactly_one_of_core_border_and_noise(backend):
    result = gpudbscan.fit(LINE, 1, 3, **backend)
    kinds = np.stack([result.core_mask, result.border_mask, result.noise_mask])
    assert kinds.sum(axis=0).tolist() == [1] * 8
    assert kinds.argmax(axis=0).tolist() == [1, 0, 0, 1, 1, 0, 1, 2]
    assert (result.labels.dtype, result.sizes.tolist()) == (np.int64, [4, 3])
    assert {"find cores", "link cores", "attach borders"} < set(result.plan.seconds)


def test_the_repr_has_the_counts_and_the_largest_sizes():
    assert repr(gpudbscan.fit(LINE, 1, 3)).splitlines()[:3] == [
        "2 clusters in 8 points (eps=1, min_samples=3, euclidean)",
        "  3 core, 4 border, 1 noise (12.5%)",
        "  largest: 4, 3",
    ]


@pytest.mark.parametrize(("eps", "advice"), [(0.1, ["raise eps"]), (1, []), (100, ["lower eps"])])
def test_the_repr_advises_a_larger_or_smaller_eps(eps, advice):
    summary = repr(gpudbscan.fit(LINE, eps, 3))
    assert [words for words in ("raise eps", "lower eps") if words in summary] == advice
