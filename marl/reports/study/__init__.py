"""The report of a study: methods compared over seeds and tasks."""
