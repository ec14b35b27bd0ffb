"""Real tasks that train in seconds, to judge `auto`, `tune` and the guard beside their peers.

The baseline is a cosine schedule whose peak was tuned on a grid. `results` writes the tables.

Imports run one way: the modules with tables -> scores -> methods -> range_test, cache -> training
-> tasks -> models, data.
"""
