"""What the services say to each other, and how. Internal: see docs/protocol.md for the wire."""

VERSION = 2
