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


def generation_of(architecture: int) -> int:
    """Returns 75, 80 or 90 for the kernels that such a GPU gets, or 0 if they are turned off."""
    own = architecture if architecture in (75, 90) else 80
    return min(own, {"auto": 90, "sm80": 80, "sm75": 75, "off": 0}[settings.matrix()])


def generations() -> frozenset[int]:
    """Returns the generation of each GPU that has one."""
    settings.matrix()  # a bad value is an error without a GPU too
    return frozenset(map(generation_of, architectures())) - {0}
