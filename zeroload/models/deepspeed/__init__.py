"""The only home of DeepSpeed's private attributes."""
