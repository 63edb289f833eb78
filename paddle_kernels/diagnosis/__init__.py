"""The commands that tell whether an install is usable, and why not."""
