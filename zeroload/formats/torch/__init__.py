"""What `torch.save` and `torch.distributed.checkpoint` write, read without running any of it."""
