"""HTML reports and tables on a run, a sweep or a corpus."""
