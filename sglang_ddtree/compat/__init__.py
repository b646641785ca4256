"""What depends on the SGLang release, and what serving on a CPU needs."""
