"""What kernels cost on a GPU. docs/prediction.md gives the formulas."""
