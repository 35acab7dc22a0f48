"""Edits that a user could make to a script, each as a transformation of what the script was seen to do."""
