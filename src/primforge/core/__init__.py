"""Types, layouts, descriptions, errors and settings: the words that every layer shares."""
