"""Run by every Python process that a test starts, to spare it most of the garbage collector's work.

The tests start hundreds of processes, and each imports PyTorch, Ray or MLflow. The collector would walk over those
modules' objects again and again during the import, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
