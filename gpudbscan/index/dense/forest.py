"""The dense index's minimum spanning forest: Borůvka's rounds, which scan only what the nearest lists leave open.

The *known* edges are the listed pairs and those that were measured since. A component's lightest known edge bounds its
lightest edge from above. Each point has a lower bound on the weights of its edges to other components, at first its
floor. Only a point whose lower bound is below its component's upper bound has to search. Arrays are by position.
"""

from typing import Any

import numpy as np

from gpudbscan.index import spanning
from gpudbscan.index.dense.edge_generator import BlockLayout, EdgeGenerator, EdgeQuery
from gpudbscan.index.dense.nearest import measure_within_groups
from gpudbscan.index.spanning import NO_ROW, Edges, NearestLists
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.dense.scheduling import EXCLUDED

LISTED_PAIR_BYTES = 96  # with its list entry, and the temporaries of a round
MIN_SETTLED_FRACTION = 1 / 16  # of the components: if this many need no scan, they merge first, since a scan costs more


class ForestSearch:
    def __init__(self, generator: EdgeGenerator[Any, Any], layout: BlockLayout, lists: NearestLists) -> None:
        self.generator, self.layout, self.xp = generator, layout, generator.device.xp
        xp, k = self.xp, lists.rows.shape[1]
        generator.device.check_memory_budget(LISTED_PAIR_BYTES * lists.rows.size, "the spanning forest")
        self.positions = xp.arange(layout.point_count, dtype=np.int32)
        self.floors = lists.reduced[:, -1][layout.order]
        self.lower_bounds = self.floors.copy()
        row_positions, listed_rows = layout.to_row_order(self.positions), lists.rows.ravel()
        listed = Edges(
            left=xp.repeat(row_positions, k), right=row_positions[listed_rows], reduced=lists.reduced.ravel()
        )
        self.known = spanning.assign_edge_weights(spanning.select_edges(listed, listed_rows != NO_ROW), self.floors)

    def find_forest(self) -> Edges:
        forest = spanning.run_boruvka(self.positions, self.find_lightest)
        return forest._replace(left=self.layout.order[forest.left], right=self.layout.order[forest.right])

    def find_lightest(self, component_ids: Array, component_count: int) -> Edges:
        """Return the components' lightest edges, with an infinite weight for each that waits for a later round."""
        xp, known = self.xp, self.known
        self.known = spanning.select_edges(known, component_ids[known.left] != component_ids[known.right])
        lightest = spanning.keep_lightest(component_ids, component_count, [self.known])
        searching_mask = self.lower_bounds < lightest.reduced[component_ids]
        searching_counts = xp.zeros(component_count, np.int64)
        xp.add.at(searching_counts, component_ids[searching_mask], 1)
        is_waiting = searching_counts > 0
        settled_count = int((~is_waiting & (lightest.reduced < np.inf)).sum())
        if settled_count < MIN_SETTLED_FRACTION * int(is_waiting.sum()):
            # The costliest component may wait: if it has an edge, so has another, and the round makes progress.
            is_waiting = xp.arange(component_count) == searching_counts.argmax()
            searching_mask &= ~is_waiting[component_ids]
            if searching_mask.any():
                lightest = self.scan_for_lighter(component_ids, lightest, searching_mask)
        proven_weights = xp.where(is_waiting, 0.0, lightest.reduced)
        self.lower_bounds = xp.maximum(self.lower_bounds, proven_weights[component_ids])
        return lightest._replace(reduced=xp.where(is_waiting, np.inf, lightest.reduced))

    def sample_edges(self, component_ids: Array, searching_mask: Array) -> Edges:
        """Measure a few edges per searching point, so that even a component with no known edge has an upper bound."""
        xp, point_count, searching = self.xp, self.layout.point_count, self.positions[searching_mask]
        shifts = 1, -1, self.layout.block_size // 2, point_count // 2
        left = xp.concatenate([searching] * len(shifts))
        right = xp.concatenate([(searching + shift) % point_count for shift in shifts]).astype(np.int32)
        leaves_component = component_ids[left] != component_ids[right]
        left, right = left[leaves_component], right[leaves_component]
        reduced = measure_within_groups(self.generator, self.layout, left, right) if len(left) else xp.zeros(0)
        return spanning.assign_edge_weights(Edges(left=left, right=right, reduced=reduced), self.floors)

    def scan_for_lighter(self, component_ids: Array, lightest: Edges, searching_mask: Array) -> Edges:
        """Return `lightest`, made exact for the components of the searching points."""
        xp, generator, layout, component_count = self.xp, self.generator, self.layout, len(lightest.left)
        is_unbounded = lightest.reduced[component_ids] == np.inf
        sampled = self.sample_edges(component_ids, searching_mask & is_unbounded)
        found = Edges(
            left=self.positions, right=xp.zeros_like(self.positions), reduced=xp.full(len(self.floors), np.inf)
        )

        lightest = spanning.keep_lightest(component_ids, component_count, [lightest, sampled])

        def record_found_edges() -> Edges:
            """A found edge also limits the search of its target's component. So `lightest` has to keep it, even once
            its query has replaced it with a lighter one.
            """
            nonlocal lightest
            found_edges = spanning.select_edges(found, found.reduced < np.inf)
            lightest = spanning.keep_lightest(component_ids, component_count, [lightest, found_edges])
            return found_edges

        def get_query() -> EdgeQuery:
            record_found_edges()
            upper_bounds = lightest.reduced[component_ids]
            limits = xp.where(
                searching_mask & (self.lower_bounds < upper_bounds), xp.nextafter(upper_bounds, -1.0), -1.0
            )
            target_ids = xp.where(self.lower_bounds <= limits.max(), component_ids, np.int32(EXCLUDED))
            return EdgeQuery(limits=limits, component_ids=target_ids, ranks_components=True)

        self.generator, self.layout = generator, layout = generator.adapt_filter(layout, get_query().limits)
        for edges in generator.scan(layout, layout, get_query):
            edges.update_lightest(
                generator.measure_edges(layout, layout, edges), self.floors, found.reduced, found.right
            )
        # A point keeps one found edge, and the best of those will bound later rounds. Memory stays linear.
        self.known = spanning.concatenate_edges([self.known, record_found_edges()])
        return lightest
