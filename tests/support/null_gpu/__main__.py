import os
import sys
from pathlib import Path

SUPPORT = str(Path(__file__).parents[1].absolute())
sys.path.insert(0, SUPPORT)

import null_gpu  # noqa: E402

paths = os.pathsep.join(filter(None, [SUPPORT, os.environ.get("PYTHONPATH")]))
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | null_gpu.environment() | {"PYTHONPATH": paths})
