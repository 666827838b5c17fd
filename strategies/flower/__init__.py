"""The stages as ordinary Flower strategies, and the format of their replies."""
