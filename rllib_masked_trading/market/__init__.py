"""The account kernel, its CPU and CUDA simulators, and the Gymnasium envs on top."""
