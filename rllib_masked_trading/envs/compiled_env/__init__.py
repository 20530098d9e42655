"""A user's own env, written as three plain functions and compiled for the CPU and for CUDA."""
