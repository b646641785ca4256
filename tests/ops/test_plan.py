import math

import pytest

from sglang_ddtree.ops.plan import allocate_plan, count_partitions

MOST_ROW_TILES = math.ceil(257 * 128 / 48)


@pytest.mark.parametrize("sm_count", [108, 132, 148, 188])
def test_blocks_fill_their_waves_and_scratch_stays_small(sm_count):
    for row_tiles in range(1, MOST_ROW_TILES + 1):
        partitions = count_partitions(row_tiles, sm_count)
        waves = partitions * row_tiles / sm_count
        assert waves / math.ceil(waves) > 0.66
        plan = allocate_plan((512, row_tiles, 48, 262_144), partitions, "meta")
        assert plan.nbytes < 80e6


def test_one_row_tile_gets_a_partition_for_each_sm():
    assert count_partitions(1, 188) == 188


def test_more_waves_are_used_when_one_would_idle_a_third_of_the_gpu():
    assert count_partitions(87, 132) == 3
