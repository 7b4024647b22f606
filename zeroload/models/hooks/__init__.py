"""Modules' own state-dict hooks, run on tensors that are read only when used."""
