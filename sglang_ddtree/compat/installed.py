"""What a rank needs from SGLang, under one name whichever release is installed."""

from sglang_ddtree.compat.release import IS_1_0

if IS_1_0:
    from sglang_ddtree.compat import sglang_1_0 as seams
else:
    from sglang_ddtree.compat import sglang_0_5 as seams  # type: ignore[no-redef]

__all__ = ["seams"]
