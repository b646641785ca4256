"""The `ddtree` attention backend."""
