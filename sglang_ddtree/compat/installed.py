"""What a rank needs from SGLang, under one name whichever release is installed."""

from importlib import import_module
from typing import cast

from sglang_ddtree.compat.api import SglangApi
from sglang_ddtree.compat.release import INSTALLED

sglang_api = cast(SglangApi, import_module(f"{__package__}.{INSTALLED.module}"))
