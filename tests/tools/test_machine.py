"""What a benchmark's results say of its run."""

from bench.lib import machine


def test_results_hold_no_key():
    flags = ["--api-key", "one", "--admin-api-key=two", "--page-size", "16"]
    shown = ["--api-key", "<redacted>", "--admin-api-key=<redacted>", "--page-size", "16"]
    assert machine.without_keys(flags) == shown and machine.without_keys([]) == []
