"""Argument checks, dispatch, collectives, and agreement between ranks."""
