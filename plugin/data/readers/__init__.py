"""One file for each kind of source. A reader lists what a source holds, and `decoding.py` turns that into pixels."""
