"""The ids that each commit changed, so that two versions of a table need not be read whole."""
