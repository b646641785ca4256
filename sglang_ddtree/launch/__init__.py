"""Serve configs, the GPUs that they need, and a server in a child process."""
