"""Record launches of Triton kernels from their source, with no compiler and no driver."""
