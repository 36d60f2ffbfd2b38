"""Select one of many clusterings of the same points, made at increasing values of eps.

Clusters only grow and merge as eps increases, so the clusterings are the levels of a hierarchy. The excess-of-mass
rule of Campello, Moulavi and Sander selects its most persistent clusters. A level's score is its adjusted Rand index to
those clusters, less a penalty for how much the levels on either side of it differ. The penalty keeps eps above the
range in which clusters still gain their outer points, and below the range in which they absorb the noise.
"""

import numpy as np

# These were tuned on 150 generated sets of moons, circles and blobs with noise.
INSTABILITY_PENALTY = 0.6  # the weight of the difference between adjacent levels
SCORE_TOLERANCE = 0.002  # scores this close to the best form a plateau, whose middle is taken
MIN_STABILITY_SCORE = 0.5  # below this the data has no clusters to select


def compute_adjusted_rand_index(first: np.ndarray, second: np.ndarray) -> float:
    """Noise counts as one more class. scikit-learn's function would take a second to import, and sorts its labels."""

    def count_ordered_pairs(codes: np.ndarray) -> float:
        counts = np.bincount(codes).astype(np.float64)
        return float(counts @ (counts - 1))

    pairs_in_both = count_ordered_pairs((first + 1) * (second.max() + 2) + second + 1)
    pairs_in_first, pairs_in_second = count_ordered_pairs(first + 1), count_ordered_pairs(second + 1)
    expected_pairs = pairs_in_first * pairs_in_second / (len(first) * (len(first) - 1))
    max_excess = (pairs_in_first + pairs_in_second) / 2 - expected_pairs
    return (pairs_in_both - expected_pairs) / max_excess if max_excess else 1.0


def select_clusters_by_excess_of_mass(levels: list[np.ndarray], level_weights: np.ndarray) -> np.ndarray:
    """Return the labels of the disjoint clusters with the most mass, which is size times weight summed over levels.

    The root is never selected.
    """
    selected_ids = np.full(len(levels[0]), -1)
    child_labels, next_id = selected_ids.copy(), 0  # the previous level's labels, and the id of its cluster 0
    own_mass: np.ndarray = np.zeros(0)  # for each cluster of the previous level: its mass since it formed
    descendant_mass: np.ndarray = np.zeros(0)  # and the most that disjoint descendants have
    for labels, weight in zip(levels, level_weights, strict=True):
        cluster_count, in_both_levels = labels.max() + 1, (labels >= 0) & (child_labels >= 0)
        children, first_rows = np.unique(child_labels[in_both_levels], return_index=True)
        parents = labels[in_both_levels][first_rows]
        is_merged = (np.bincount(parents, minlength=cluster_count) > 1)[parents]

        is_selected = np.zeros(len(own_mass) + 1, bool)  # noise indexes the last entry
        is_selected[children] = is_merged & (own_mass[children] >= descendant_mass[children])
        selected_ids = np.where(is_selected[child_labels], next_id + child_labels, selected_ids)
        next_id += len(own_mass)

        best_mass = np.maximum(own_mass, descendant_mass)
        inherited_mass = np.where(is_merged, best_mass[children], descendant_mass[children])
        descendant_mass = np.bincount(parents, inherited_mass, cluster_count)
        continued_mass = np.bincount(parents, own_mass[children] * ~is_merged, cluster_count)
        own_mass = continued_mass + weight * np.bincount(labels + 1)[1:]
        child_labels = labels
    if np.count_nonzero(own_mass) > 1:
        is_selected = np.append(own_mass >= descendant_mass, False)
        selected_ids = np.where(is_selected[child_labels], next_id + child_labels, selected_ids)
    return np.unique(np.append(selected_ids, -1), return_inverse=True)[1][:-1] - 1


def find_most_stable_eps(levels: list[np.ndarray], eps_values: np.ndarray) -> float | None:
    """`levels` are the labels at `eps_values`, a geometric sequence. Return None if no level scores enough."""
    selected_labels = select_clusters_by_excess_of_mass(levels, eps_values[0] / eps_values)
    if selected_labels.max() < 0:
        return None
    similarities = np.array([compute_adjusted_rand_index(labels, selected_labels) for labels in levels[1:-1]])
    instabilities = 1 - np.array(list(map(compute_adjusted_rand_index, levels[:-2], levels[2:])))
    scores = similarities - INSTABILITY_PENALTY * instabilities
    if scores.max() < MIN_STABILITY_SCORE:
        return None
    plateau = np.flatnonzero(scores >= scores.max() - SCORE_TOLERANCE)
    return float(eps_values[1 + plateau[len(plateau) // 2]])
