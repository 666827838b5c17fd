"""Real devices: keys and kits, the server, the device agent and service files."""
