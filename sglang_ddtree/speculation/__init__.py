"""`--speculative-algorithm DDTREE`: draft trees from a DFlash drafter."""
