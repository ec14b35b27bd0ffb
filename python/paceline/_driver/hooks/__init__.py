"""The features of a run. Each is one `Hook`, and `Session.__init__` lists them in their order."""
