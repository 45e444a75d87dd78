"""The stages of the bundle's `run.sh`: is a GPU right, how fast is it, and which tiles suit it."""
