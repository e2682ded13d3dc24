"""`python -m keras_fused check`: every family of kernels against the reference, on each device."""
