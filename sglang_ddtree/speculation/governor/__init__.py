"""Chooses before each step how many tokens of each request to verify, by measured cost.

`ladder`, `costs`, `acceptance` and `policy` work on numbers alone. The rest touches SGLang.
"""
