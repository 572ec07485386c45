"""Gives a provider's attempts to workers that pull them from a queue, whatever the provider.

A worker is itself an attempt, which the back end submits, watches and cancels like any other.
"""
