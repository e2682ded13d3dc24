"""From a Keras model to a graph, and `fuse` on top of that.

While the backend traces, `tracer` runs a model's `call` once and defers its stock layers.
`lowering` turns those and the ops between them into a graph, with the `converters`. Without a
trace, `eager` walks a Functional model. `survey` and `report` say what either would do.
"""
