"""Sources, partitions and augmentation."""
