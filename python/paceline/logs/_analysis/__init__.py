"""What is done with a log once it has been read: the report, the forecast, replays and checks.

A pickled `Report` names the types of its fields by their modules in this package. So each of those
types must stay importable from the module that has it now.
"""
