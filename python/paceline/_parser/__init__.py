"""The text form of schedules and plans. It is parsed with `ast`, and never run."""
