"""The CPU schedules. `choice` asks them in turn."""
