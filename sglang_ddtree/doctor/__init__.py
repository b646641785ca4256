"""The checks behind `sglang-ddtree doctor`. Each yields findings."""
