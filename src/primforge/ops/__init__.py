"""The operations, one to a file: what each means, as a plan."""
