"""The kernels and their references."""
