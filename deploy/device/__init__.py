"""The device: a small agent that holds the connection, and a warm worker that trains."""
