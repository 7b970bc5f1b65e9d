"""Noise, mechanisms, accounting and the ledger: everything that an ε rests on."""
