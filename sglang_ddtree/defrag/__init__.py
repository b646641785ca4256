"""Keeps each request's and cached prefix's KV slots in long runs.

A repair is a permutation of the pool's pages, applied to the rows and to everything that names
them. So it needs no free slot, and a plan that has gone stale can only be a poor one, never a wrong
one. `layout` and `moves` work on numbers alone. The rest touches SGLang.
"""
