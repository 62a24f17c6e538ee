"""Methods whose clients differ in the width or the architecture of their models."""
