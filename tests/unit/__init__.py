"""Logic that needs no server, no kernel and no model."""
