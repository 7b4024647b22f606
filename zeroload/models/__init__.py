"""Live things as tensors: modules, engines, optimizers, hooks, and their libraries' names."""
