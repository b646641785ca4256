"""The SGLang release that the hooks were tested against."""

import re
from importlib.metadata import version

from sglang_ddtree.errors import UnsupportedError

TESTED = "0.5.23"
_OLDEST_FLASHINFER = "0.7.2"


def check() -> None:
    installed = version("sglang")
    if not re.fullmatch(rf"{re.escape(TESTED)}(\.post\d+)?(\+.*)?", installed):
        raise UnsupportedError(
            f"The ddtree backend has not been tested with SGLang {installed}, and depends on its "
            f"internals. Install the tested release: `pip install sglang=={TESTED}`."
        )


def check_flashinfer() -> None:
    """SGLang checks this only when FlashInfer is named as a backend, but our prefill uses it."""
    from sglang.srt.utils import assert_pkg_version, get_bool_env_var

    if not get_bool_env_var("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"):
        remedy = f"Run `pip install flashinfer-python=={_OLDEST_FLASHINFER}`."
        try:
            assert_pkg_version("flashinfer_python", _OLDEST_FLASHINFER, remedy)
        except Exception as error:  # SGLang raises no narrower kind
            raise UnsupportedError(str(error)) from error
