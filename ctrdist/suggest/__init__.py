"""All guessing about files and columns. A draft job holds the answers; other jobs ask per file."""
