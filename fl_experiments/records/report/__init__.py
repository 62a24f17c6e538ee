"""The comparison of runs: tables, figures and the page.

In reading order: `grouping` and `settings` score each setting over its seeds; `layout` gives the swept keys their
places; `table` tunes each cell, and compares it with the baseline if `comparability` allows. `grids` turns it into
text, `notes` explains it, and `caveats` says what to beware of. The other files present it, and `writing` writes all.
"""
