"""The SGLang releases that the hooks were tested against, and what little start-up must know."""

import re
from importlib.metadata import distributions, version
from itertools import islice
from typing import Any

from sglang_ddtree.errors import UnsupportedError

TESTED = "0.5.23"
NEWEST = "1.0.1"
IS_1_0 = any(found.version.startswith("1.") for found in islice(distributions(name="sglang"), 1))
FIRST_RESOLUTION_STEP = "validate_removed_options" if IS_1_0 else "handle_deprecated_dp_attention"
_OLDEST_FLASHINFER = "0.7.7" if IS_1_0 else "0.7.2"
_OTHER_RELEASES_FIELDS = (
    ("enable_dp_attention", "enable_pdmux")
    if IS_1_0
    else (
        "cuda_graph_persistence",
        "enable_prefill_weight_versions",
        "speculative_dflash_draft_kv_ring",
        "training_free_loop",
    )
)


def check() -> None:
    installed = version("sglang")
    if re.sub(r"(\.post\d+)?(\+.*)?$", "", installed, count=1) not in (TESTED, NEWEST):
        raise UnsupportedError(
            f"The ddtree backend has not been tested with SGLang {installed}, and depends on its "
            f"internals. Install a tested release: `pip install sglang=={NEWEST}` or "
            f"`sglang=={TESTED}`."
        )


def setting(args: Any, field: str) -> Any:
    """None for a flag that only the other release has."""
    return None if field in _OTHER_RELEASES_FIELDS else getattr(args, field)


def check_flashinfer() -> None:
    """SGLang checks this only when FlashInfer is named as a backend, but our prefill uses it."""
    from sglang.srt.utils import assert_pkg_version, get_bool_env_var

    if not get_bool_env_var("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"):
        remedy = f"Run `pip install flashinfer-python=={_OLDEST_FLASHINFER}`."
        try:
            assert_pkg_version("flashinfer_python", _OLDEST_FLASHINFER, remedy)
        except Exception as error:  # SGLang raises no narrower kind
            raise UnsupportedError(str(error)) from error


def read_model_config(path: str, **options: Any) -> Any:
    if IS_1_0:
        from sglang.srt.hf_transformers import get_config
    else:
        from sglang.srt.utils.hf_transformers_utils import get_config
    return get_config(path, **options)
