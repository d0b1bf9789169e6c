"""One module per command. Each has `main(invocation)`, which returns the exit code."""
