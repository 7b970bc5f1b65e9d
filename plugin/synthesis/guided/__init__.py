"""Guided votes, which tell a candidate in which direction its voters lie."""
