"""The report of a cross-play tournament."""
