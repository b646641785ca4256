import sys

from sglang_ddtree.cli import main

sys.exit(main())
