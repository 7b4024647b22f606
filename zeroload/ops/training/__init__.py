"""The training state that a resumable save writes and `resume` restores."""
