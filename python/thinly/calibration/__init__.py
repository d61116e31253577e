"""Pruning that looks at the inputs which each layer gets."""
