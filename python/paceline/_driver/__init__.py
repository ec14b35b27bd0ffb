"""Every decision that the adapters share, whatever the framework."""

# Pickles of format version 1 name `Driver` here.
from paceline._driver.driver import Driver

__all__ = ["Driver"]
