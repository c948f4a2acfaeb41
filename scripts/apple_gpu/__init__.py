"""Compiling Metal kernels for the M1's GPU on Linux, with Mesa's open compiler, and reading its listings."""
