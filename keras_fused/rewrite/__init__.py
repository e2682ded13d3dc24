"""`fuse`, `unfuse` and `fusion_report`.

`graph` records a model, `spellings` reads its nodes, `blocks`, `chains` and `pointwise` group them,
`replay` runs the groups, and `calls` puts that in the place of a model's `call`.
"""

from keras_fused.rewrite.api import fuse, fusion_report, unfuse
from keras_fused.rewrite.report import FusionReport

__all__ = ["FusionReport", "fuse", "fusion_report", "unfuse"]
