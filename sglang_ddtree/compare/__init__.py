"""Serves one agent workload with a config and with stock SGLang, and reports the difference."""
