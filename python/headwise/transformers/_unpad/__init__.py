"""`unpad`: a padded batch runs as groups of rows of like length, each cut to its longest row."""
