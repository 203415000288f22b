"""The stored format: key names, records and shared values. No I/O."""
