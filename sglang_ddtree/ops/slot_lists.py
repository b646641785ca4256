"""Reads or renumbers thousands of separate tensors of slots, in one launch.

A table has a row for each, made by `row_for`. Its owner keeps the tensors alive, and no two may
share memory.
"""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch

from sglang_ddtree.ops import checks, device

ADDRESS, LENGTH, ENTRY_BYTES, PAGE_SIZE = range(4)
Row = tuple[int, int, int, int]


def row_for(slots: torch.Tensor, page_size: int) -> Row:
    """A list of pages has a `page_size` of 1."""
    checks.expect_dtype("slots", slots, torch.int32, torch.int64)
    if not slots.is_contiguous():
        raise ValueError("slots must be contiguous")
    return slots.data_ptr(), slots.numel(), slots.element_size(), page_size


def page_counts(table: np.ndarray) -> np.ndarray:
    return -(-table[:, LENGTH] // table[:, PAGE_SIZE])


def read_pages(table: np.ndarray, where: torch.device) -> torch.Tensor:
    """The pages of each list, end to end. A list must start where a page does."""
    counts = page_counts(table)
    pages = torch.empty(int(counts.sum()), dtype=torch.int32, device=where)
    if len(pages) and device.has_kernels(pages):
        device.launch(where, device.DEFRAG, "read_pages", _for_kernel(table, counts, where), pages)
    elif len(pages):
        np.concatenate([slots[::size] // size for slots, size in _views(table)], out=pages.numpy())
    return pages


def renumber(table: np.ndarray, new_pages: torch.Tensor) -> None:
    """In place, a slot of page p becomes that slot of page `new_pages[p]`."""
    checks.expect_dtype("new_pages", new_pages, torch.int32)
    entries, where = int(table[:, LENGTH].sum()), new_pages.device
    if entries and device.has_kernels(new_pages):
        lists = _for_kernel(table, table[:, LENGTH], where)
        device.launch(where, device.DEFRAG, "renumber_slots", lists, entries, new_pages)
        return
    for slots, size in _views(table):
        is_in_pool = (slots >= 0) & (slots // size < len(new_pages))
        pages, offsets = np.divmod(slots[is_in_pool], size)
        slots[is_in_pool] = new_pages.numpy()[pages] * size + offsets


def _for_kernel(table: np.ndarray, items: np.ndarray, where: torch.device) -> torch.Tensor:
    with_ends = table.copy()
    with_ends[:, LENGTH] = items.cumsum()
    return device.upload(with_ends, where)


def _views(table: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    for address, length, entry_bytes, page_size in table.tolist():
        if length:
            memory = (ctypes.c_char * (length * entry_bytes)).from_address(address)
            yield np.frombuffer(memory, f"i{entry_bytes}"), page_size
