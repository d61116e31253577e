"""MVUE, FP8 and fused MLPs, as arrangements of the library's steps."""
