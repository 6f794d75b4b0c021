"""Files and data frames become Arrow columns. Text is parsed strictly, as its `Dialect` says."""
