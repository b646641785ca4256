"""The SGLang release that the hooks were tested against."""

import re
from importlib.metadata import version

from sglang_ddtree.errors import UnsupportedError

TESTED = "0.5.23"


def check() -> None:
    installed = version("sglang")
    if not re.fullmatch(rf"{re.escape(TESTED)}(\.post\d+)?(\+.*)?", installed):
        raise UnsupportedError(
            f"The ddtree backend has not been tested with SGLang {installed}, and depends on its "
            f"internals. Install the tested release: `pip install sglang=={TESTED}`."
        )
