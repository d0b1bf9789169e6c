"""From an inventory and a config to supervised processes."""
