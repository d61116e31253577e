"""Timing a model's layers, and keeping the fastest kernels."""
