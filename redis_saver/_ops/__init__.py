"""Every operation, written once as a generator that yields requests to a driver."""
