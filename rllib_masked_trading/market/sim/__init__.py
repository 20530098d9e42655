"""The simulator: episodes over the kernel, on the CPU and in CUDA."""
