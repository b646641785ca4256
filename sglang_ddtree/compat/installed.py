"""What a rank needs from SGLang, under one name whichever release is installed."""

from sglang_ddtree.compat.release import IS_1_0

if IS_1_0:
    from sglang_ddtree.compat import sglang_1_0 as sglang_api
else:
    from sglang_ddtree.compat import sglang_0_5 as sglang_api  # type: ignore[no-redef]

__all__ = ["sglang_api"]
