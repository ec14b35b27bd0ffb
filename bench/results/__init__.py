"""Measures every figure that the docs give, and writes them there. `make results` runs it.

`catalogue` lists the tables. Each is saved as a CSV file in docs/results, and `pages` fills the
results page and the README's figures from those files alone.
"""
