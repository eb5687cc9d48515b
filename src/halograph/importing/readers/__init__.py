"""From the bytes of a file to batches of rows. `formats.py` lists the readers."""
