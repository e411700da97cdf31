"""The page that `--report` writes, and the record of a run that it is made from."""
