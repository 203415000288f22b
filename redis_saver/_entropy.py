"""Draws numbers that must differ from each other, but need not be secret."""

import os
import random
import time

# Not the shared generator, which applications seed. Not the system's either: each call of that
# hands the GIL to another thread, which slows a blocking run.
_generator = random.Random()
if os.name == "posix":
    os.register_at_fork(after_in_child=_generator.seed)


def random_bits(count: int) -> int:
    # The clock keeps apart copies that no hook tells of, such as those of a machine's snapshot.
    return (_generator.getrandbits(count) + time.time_ns()) % (1 << count)
