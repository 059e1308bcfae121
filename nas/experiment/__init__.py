"""What `nas search` and `nas train` share: configuration, the data set, training jobs and scoring finalists."""
