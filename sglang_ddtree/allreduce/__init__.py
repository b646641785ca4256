"""The start-up contest between all-reduce paths, and the routes that follow from it."""
