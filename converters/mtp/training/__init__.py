"""Fits a head to its text."""
