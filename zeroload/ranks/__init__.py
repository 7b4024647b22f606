"""The ranks of a call: how they meet, agree and fail together."""
