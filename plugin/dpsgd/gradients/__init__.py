"""The gradient of each record or patient alone.

`units.py` runs the user's step, in a loop or through `vectorized.py`.
"""
