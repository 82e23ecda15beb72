"""The .litertlm file, its metadata, and the names in it."""
