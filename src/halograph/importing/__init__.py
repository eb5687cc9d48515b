"""From users' files, tables and arrays to a store. A row passes these in turn:

readers/ -> columns/ -> nodes/ or edges/ -> numbering.py -> writing/
"""
