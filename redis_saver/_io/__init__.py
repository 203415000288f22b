"""All Redis I/O: what operations may ask for, and the drivers that carry it out."""
