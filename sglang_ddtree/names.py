"""The names under which SGLang and its users know the plugin."""

BACKEND = "ddtree"
ALGORITHM = "DDTREE"

BUDGET_FLAG = "--speculative-ddtree-budget"
GOVERNOR_FLAG = "--ddtree-governor"
MAX_BATCH_FLAG = "--ddtree-governor-max-batch"
DEFRAG_FLAG = "--ddtree-defrag"

ALWAYS_CONTEST = "SGLANG_DDTREE_ALLREDUCE_CONTEST"
STARTED_BY_SERVE = "SGLANG_DDTREE_STARTED_BY_SERVE"  # `sglang-ddtree serve` tells the plugin
