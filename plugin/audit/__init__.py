"""Attacks that measure what leaks. Their results come from private data and are outside any ε."""
