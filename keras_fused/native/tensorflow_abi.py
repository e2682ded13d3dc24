"""Names the binary interface of an installed TensorFlow, without importing it.

The build backend runs this file by itself, so it imports nothing from the package.
"""

import hashlib
import re
from pathlib import Path

_RELEASE = re.compile(r"tensorflow(?:_cpu)?-(\d+\.\d+)\.\d+\.dist-info")


def abi_of(package: Path) -> str:
    """Returns a name that two TensorFlow packages share only if one binding serves both.

    The official wheels of one minor release share theirs, such as `2.20`. Any other build, such as
    a nightly or conda's, is named after the hash of its library.
    """
    for record in package.parent.glob("tensorflow*.dist-info/WHEEL"):
        release = _RELEASE.fullmatch(record.parent.name)
        if release and "manylinux" in record.read_text():
            return release[1]
    with (package / "libtensorflow_framework.so.2").open("rb") as library:
        return f"build-{hashlib.file_digest(library, 'sha256').hexdigest()[:12]}"
