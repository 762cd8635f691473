"""Mosaic's interpreter gives each peer a copy of its own, so it cannot see a shared copy overtake a slow peer.

Here a mark in global memory stands for each use of a stage, and whoever fills that stage again reads the peers' marks.
"""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from kernel_checks import INTERPRETS_MOSAIC, memory_checked

from pallas_kernels import mosaic

pytestmark = INTERPRETS_MOSAIC
STEPS, STAGES, PEERS = 5, 2, 4


def marks_seen(barriers_used, capfd):
    def kernel(_, source, used, seen, held, *barriers):
        me = mosaic.peer(PEERS)

        def start(step, stage, arrived):
            @pl.when(step >= STAGES)
            def _():
                seen[me, step - STAGES] = sum(used[peer, step - STAGES] for peer in range(PEERS))

            mosaic.fetch(source, held.at[stage], arrived, PEERS)

        def use(step, stage, carry):
            used[me, step] = jnp.int32(1)
            return carry

        mosaic.pipeline(STEPS, start, use, jnp.int32(0), barriers[:barriers_used])

    results = [jax.ShapeDtypeStruct((PEERS, count), jnp.int32) for count in (STEPS, STEPS - STAGES)]
    scratch = [mosaic.tiled((STAGES, 64, 64), "bfloat16"), *mosaic.pipeline_barriers(STAGES, 1, PEERS)]

    def run(how):
        return mosaic.launch(kernel, "marks", results, (1,), scratch, PEERS, how)(jnp.ones((64, 64), "bfloat16"))

    return memory_checked("mosaic", run, capfd)[1]


def test_a_stage_is_filled_again_only_when_every_peer_has_used_it(capfd):
    assert (marks_seen(2, capfd) == PEERS).all()


def test_without_the_peers_barrier_that_would_be_a_race(capfd):
    with pytest.raises(Exception, match="RACE DETECTED"):
        marks_seen(1, capfd)
