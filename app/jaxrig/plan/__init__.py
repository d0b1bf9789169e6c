"""Compile for GPUs that need not be present, and read the program."""
