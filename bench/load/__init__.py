"""Makes the load: the client on one side of a gateway, the engine on the other, and the check of each reply."""
