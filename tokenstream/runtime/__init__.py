"""Threads, processes, counters and progress."""
