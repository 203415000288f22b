"""Real servers, topologies and faults for the tests."""
