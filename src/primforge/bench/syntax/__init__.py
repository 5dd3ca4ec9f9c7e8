"""benchdnn's command lines and batch files, read into problems."""
