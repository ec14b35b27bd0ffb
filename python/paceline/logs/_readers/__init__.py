"""From a file to a `Log`: `formats` picks a reader, which fills `Columns` for `steps` to order."""
