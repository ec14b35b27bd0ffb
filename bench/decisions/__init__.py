"""Real tasks that train in seconds, to judge `auto`, `tune` and rollbacks beside their peers.

The baseline is always a cosine schedule whose peak was tuned on a grid. Three commands print
tables: `python -m decisions`, `python -m decisions.tuning` and `python -m decisions.rescues`.

Imports run one way: table -> methods -> range_test, cache -> training -> tasks -> models, data.
"""
