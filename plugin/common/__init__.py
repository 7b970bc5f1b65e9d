"""Helpers that know nothing of privacy, sites or Lightning."""
