"""What ATen, MKL and oneDNN do on a CPU for each operator, one file to a family."""
