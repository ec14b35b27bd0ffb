"""What is done with a log, once it is read."""
