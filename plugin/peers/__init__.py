"""Talking to the other ranks or sites. Whoever does so is handed a `Group`."""
