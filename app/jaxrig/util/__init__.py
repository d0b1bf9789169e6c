"""What every package needs: errors, files, locks, text, units and versions."""
