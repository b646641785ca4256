"""The plugin's options and flags, and what each of its parts refuses.

Every SGLang process imports this package, so it imports little.
"""

from sglang_ddtree.settings.options import Options

__all__ = ["Options"]
