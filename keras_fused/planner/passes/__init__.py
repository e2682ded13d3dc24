"""The passes. Each is a pure function from one graph to another, and `pipeline` has their order."""
