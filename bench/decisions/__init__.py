"""Real tasks that train in seconds, to judge `auto` beside a tuned cosine and other peers.

Imports run one way: table -> methods -> range_test, cache -> training -> tasks -> models, data.
"""
