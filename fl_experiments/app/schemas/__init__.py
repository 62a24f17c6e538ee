"""Types and ranges of the config's keys. The values stand in `conf/`. Nothing here imports torch."""
