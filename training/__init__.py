"""Trains the bundled demo models. Run `python -m training --out DIR`."""
