"""Which matrix kernels the GPUs in use can run."""

from keras_fused.native import settings
from keras_fused.native.library import load

_HOPPER_SHARED_KIB = 228  # which its rings of TMA copies fill


def architectures() -> set[int]:
    """Returns what the code on each GPU was compiled for. A Hopper under limits counts as 80."""
    return {
        80 if gpu.architecture == 90 and gpu.shared_kib < _HOPPER_SHARED_KIB else gpu.architecture
        for gpu in load().gpus
    }


def generations() -> frozenset[int]:
    """Returns 75, 80 or 90 for the kernels that each GPU gets, unless they are turned off."""
    most = {"auto": 90, "sm80": 80, "sm75": 75, "off": 0}[settings.matrix()]
    return frozenset(min(a if a in (75, 90) else 80, most) for a in architectures()) - {0}
