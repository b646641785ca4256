"""Serving on a CPU, for the demo and the tests. SGLang's own CPU build needs Intel AMX."""
