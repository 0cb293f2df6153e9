"""Creating and repairing splits and folds that keep related rows in one partition."""
