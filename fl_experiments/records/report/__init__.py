"""The comparison of runs: tables, figures and the page."""
