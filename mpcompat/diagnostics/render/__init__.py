"""Turns a Report into terminal text, JSON or one HTML page."""
