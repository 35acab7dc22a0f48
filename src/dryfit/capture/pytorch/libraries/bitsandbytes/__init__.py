"""Drive the real bitsandbytes, whose operators have shape functions, without loading its CUDA library."""
