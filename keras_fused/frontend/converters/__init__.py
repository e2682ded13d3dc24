"""Converters turn a call of a layer or an op into nodes, however it was written.

Each names every setting that it accounts for, and how many operands it takes. `calls` applies them
to Keras's layers and ops, and `raw` to the backend's ops.
"""

from keras_fused.frontend.converters import arithmetic, einsum, layers, norms
from keras_fused.frontend.converters.table import CONVERTERS, UNSEEDED, NotUnderstood, Use, refuse
