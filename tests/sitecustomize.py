"""Python runs this in each interpreter that a test starts, because `conftest.py` puts this folder on its path.

Lightning's import makes a million objects. Looking for garbage among them takes a third of the time to start and end.
"""

import atexit
import gc

gc.set_threshold(200_000, 20, 100)
atexit.register(gc.freeze)
