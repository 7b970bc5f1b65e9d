"""The `lightning-wgt` command."""
