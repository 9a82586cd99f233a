"""HTML reports, console output and videos."""
