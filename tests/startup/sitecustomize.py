"""Python imports this as each test process starts, since the Makefile puts it on PYTHONPATH.

At the usual threshold, collecting garbage takes a quarter of the time of importing a framework.
"""

import gc

gc.set_threshold(50_000)
