"""Every private name of JAX that jaxrig relies on. tests/hooks fails when an upgrade moves one."""
