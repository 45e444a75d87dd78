"""Which of an expert's copies a route takes."""

import numpy as np

from outrider.protocol.base import Int32
from outrider.protocol.topology import Topology

TURNS = 120  # Most numbers of copies divide it.


def choices(slots: Int32, topology: Topology, replica: int, static: bool) -> Int32:
    """[experts, turns]: a slot for each turn. With `static`, the turns are the replica's ranks.

    Such a rank takes a copy of its own, or else one on its host, or else any.
    """
    order, counts = np.argsort(slots, kind="stable"), np.bincount(slots)
    turns = np.arange(topology.tp_size if static else TURNS)
    table: Int32 = order[(counts.cumsum() - counts)[:, None] + turns % counts[:, None]]
    per_set, first = len(slots) // topology.ep_size, replica * topology.tp_size
    for expert in np.flatnonzero(counts > 1) if static else ():
        copies = np.flatnonzero(slots == expert)
        nodes = (first + copies // per_set * topology.expert_slices) // topology.node_size
        for rank in turns.tolist():
            own = copies[copies // per_set == topology.expert_set(rank)]
            near = own if len(own) else copies[nodes == (first + rank) // topology.node_size]
            if len(near):
                table[expert, rank] = near[rank % len(near)]
    return table.astype(np.int32)
