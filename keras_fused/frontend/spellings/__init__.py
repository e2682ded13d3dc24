"""What a call of a layer or an op computes, however it was spelled.

A spelling names every setting that it has accounted for, and how many operands it takes.
"""

from keras_fused.frontend.spellings import arithmetic, layers, norms
from keras_fused.frontend.spellings.table import SPELLINGS, NotUnderstood, Use, refuse
