"""`doctor`: whether a server is fit to hold threads, and how to make it so."""

from redis_saver.cli.doctor.command import doctor

__all__ = ["doctor"]
