"""Policies: networks, mixtures and users' functions, and the protocol through which collectors run them."""
