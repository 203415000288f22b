"""Finding, fetching and running a local Redis server."""
