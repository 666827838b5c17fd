"""The server: Flower's SuperLink behind one public port, and the ServerApp beside it."""
