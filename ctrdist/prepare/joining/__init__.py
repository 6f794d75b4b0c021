"""Makes wide rows of a log: with side tables and histories, held out by user, and in groups.

`staging` copies the log to files of uniform columns. Each later step brings the rows of a key into
one *part*, and runs SQL on that in DuckDB. `joined` puts them back in the order of the log.
"""
