"""What is done with a log once it has been read: the report, the forecast, replays and checks.

A pickled `Report` names the types of its fields by their modules, here and in `_diagnosis`. So each
of those types must stay importable from every module that has ever defined it.
"""
