"""Clients that are reached by Flower messages: the server's side and the client's."""
