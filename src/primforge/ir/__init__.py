"""What to compute (`expr`, `stage`) and how (`kernel`, `launch`), with no target in sight."""
