"""Libraries with CUDA kernels of their own, recorded without them. Nothing here loads until a script imports one."""
