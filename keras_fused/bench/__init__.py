"""The demo and the benchmark, which set this package beside stock Keras."""
