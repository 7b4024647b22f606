"""A user's `source`, opened by the ranks that can and described to all."""
