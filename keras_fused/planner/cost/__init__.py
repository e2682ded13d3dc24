"""The cost model. It holds every tuned number, and nothing that a right result depends on."""
