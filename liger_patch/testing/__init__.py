"""Support for running and judging the kernels where there is no GPU."""
