"""Which SGLang release runs which set-up in CI, where every one on both would take two hours.

Each feature has a set-up on each release, and the two shares take about as long. A set-up that is
not named here runs on the oldest.
"""

from sglang_ddtree.compat import release

ON_BOTH = {"reference", "ddtree"}
ON_NEWEST = {
    *("two-front-ends", "eagle3-tree", "mla-drafter-paged-tree", "not-mla"),
    *("ddtree-expert-parallel", "dflash-sharded", "agents-sharded", "copying", "dspark"),
    *("hybrid", "kda", "kimi-ddtree", "kimi-eagle3"),
}


def is_installed_releases(setup):
    return setup in ON_BOTH or (setup in ON_NEWEST) == release.IS_1_0
