"""All that knows Lightning's insides. `patches.py` lists what is replaced there, and why."""

# Importing Lightning makes the package import the files of this folder. So it comes before any of them has begun.
import lightning  # noqa: F401
