"""How transformers and PEFT name and store a model's tensors."""
