"""Starting workers, supplying their rows and predicting in place, with a package for each engine."""
