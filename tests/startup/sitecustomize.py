"""Runs in every Python that a test starts. Collecting garbage is a fifth of importing SGLang."""

import gc

gc.set_threshold(200_000)
