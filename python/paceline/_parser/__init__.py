"""The reader of the text form of schedules and plans. The text is parsed with `ast`, and never run.

A text passes through these modules in turn:

1. `screening` refuses text that is too large, or that has a character which no plan needs.
2. `deep_lists` cuts the text into pieces that are shallow enough for `ast`.
3. `reader` parses the pieces, and builds what they describe from a fixed set of names.

`places` words the position of an error, for the messages of the first and the last.
"""
