"""Virtual clients."""
