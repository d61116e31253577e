"""The benchmarks behind `thinly bench`."""
