"""Builds an artifact: traces, then step labels, then the layer, direction and probe."""
