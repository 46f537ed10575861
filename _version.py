"""The one source of the version, read by the build, the Registry's tools and the pack."""

__version__ = "0.1.0"
