"""Makes `import lathe` find the package in the build folder, here and in the processes that tests start."""

import os
import sys

from program import PROGRAM

PACKAGES = str(PROGRAM.parent / "python")
sys.path.insert(0, PACKAGES)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGES, os.environ.get("PYTHONPATH")]))
