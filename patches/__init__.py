"""Run-time patches, one for each gap in SGLang. Nothing here edits an installed file.

Each module has an `apply` that is safe to repeat, and that returns a `Status`.
"""
