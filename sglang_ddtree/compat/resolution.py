"""Changes to SGLang's arguments while it resolves them. It allows declarations, not assignments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

from sglang_ddtree.plugin import ALGORITHM

Step = Callable[[Any], None]


def declare(server_args: Any, **fields: object) -> None:
    declare_resolution(server_args, "sglang_ddtree", **fields)


@contextmanager
def declared(server_args: Any, **fields: object) -> Iterator[None]:
    before = {field: getattr(resolving_view(server_args), field) for field in fields}
    declare(server_args, **fields)
    yield
    declare(server_args, **before)


def uses_ddtree(server_args: Any) -> bool:
    return (resolving_view(server_args).speculative_algorithm or "").upper() == ALGORITHM
