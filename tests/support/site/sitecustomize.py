"""Runs in every Python that a test starts. Collecting garbage is a fifth of importing SGLang."""

import gc
import os
import sys

gc.set_threshold(200_000)

if "ONE_CARD" in os.environ and "sglang_ddtree.cli" in sys.orig_argv:
    from sglang_ddtree.launch import gpus

    gpus.gpu_count = lambda: 8  # or `serve` would refuse more ranks than cards
