"""A layer's kernels in a running server, from the trace of SGLang's profiler."""

import contextlib
import gzip
import itertools
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench.lib.tables import Results
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server

_ATTENTION = "ddtree_verify_"


@contextlib.contextmanager
def recorded(server: Server) -> Iterator[list[Results]]:
    """Yields a list, which gets the trace's events when the block ends."""
    events: list[Results] = []
    with tempfile.TemporaryDirectory() as folder:
        options = {"activities": ["CPU", "GPU"], "with_stack": False, "record_shapes": False}
        server.call("/start_profile", {"output_dir": folder, **options})
        yield events
        server.call("/stop_profile", {})
        (trace,) = Path(folder).glob("*.trace.json.gz")
        events += json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]


def typical_layer(events: list[Results]) -> Results:
    """From one launch of attention to the next, over the layers with the commonest kernels.

    A kernel that starts early and waits counts that in its own time, so each comes with its end.
    """
    is_launch = {"kernel", "gpu_memcpy", "gpu_memset"}.__contains__
    kernels = sorted((one for one in events if is_launch(one.get("cat"))), key=lambda k: k["ts"])
    starts = [at for at, kernel in enumerate(kernels) if _ATTENTION in kernel["name"]]
    if len(starts) < 2:
        raise CommandError("the profiler's trace has no layer on our MLA kernel")
    alike = defaultdict(list)
    for first, following in itertools.pairwise(starts):
        by_name = sorted(kernels[first:following], key=lambda k: k["name"])  # streams interleave
        begin = kernels[first]["ts"]
        spans = [(k["ts"] - begin, k["ts"] + k["dur"] - begin) for k in by_name]
        alike[tuple(k["name"] for k in by_name)].append((kernels[following]["ts"] - begin, spans))
    names, layers = max(alike.items(), key=lambda entry: len(entry[1]))
    times, all_spans = zip(*layers, strict=True)
    timeline = [
        {"name": name, "start_us": statistics.median(begins), "end_us": statistics.median(ends)}
        for name, *spans in zip(names, *all_spans, strict=True)
        for begins, ends in [zip(*spans, strict=True)]
    ]
    return {
        "us": statistics.median(times),
        "kernels": sorted(timeline, key=lambda kernel: kernel["start_us"]),
    }
