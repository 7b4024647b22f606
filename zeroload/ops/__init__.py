"""The verbs. Each describes both ends, matches, plans, agrees, moves and agrees again."""
