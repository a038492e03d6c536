"""Timings of whole models and of single ops beside their peers. Run from the repository root, on a GPU."""
