"""Moving runs of elements between tensors: a pure plan, and the executor that runs it.

Copying bytes from files to files needs no torch, so that `convert` is small. That is why torch is imported late here.
"""
