"""`raytrain serve`, which answers robot clients by openpi's WebSocket protocol.

Start at `server.py`, which accepts connections. `messages.py` is the protocol's encoding, and `observations.py` turns
a client's keys into the arguments of `predict`.
"""
