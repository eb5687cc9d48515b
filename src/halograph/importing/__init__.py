"""From users' files, tables and arrays to a store."""
