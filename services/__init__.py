"""Outrider, an LLM inference server.

The command line and the HTTP API are the public interface. Every module here is internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
