"""The strategy `"wgt"`."""
