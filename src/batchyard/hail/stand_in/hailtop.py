"""What `import hailtop` finds in a Python job under `--hail`. It replaces itself."""

import sys

from batchyard.hail.hailtop import install

del sys.modules[__name__]
install()
