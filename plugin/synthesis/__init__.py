"""Private Evolution: private images vote, with noise, on public candidates."""
