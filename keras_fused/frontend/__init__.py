"""From a Keras model to a graph, and `fuse` on top of that.

`recorder` runs a model's `call` on `symbols`. `understanding` hands each call that it sees to one
of the `spellings`, which turns it into nodes. `fused_call` plans that graph and runs it, and
`report` plans it and says what it found.
"""
