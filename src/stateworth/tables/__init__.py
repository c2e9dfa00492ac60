"""Reading and writing tables, and parsing their cells.

A *source* is the files or the in-memory table to read. A *chunk* is a range of consecutive rows of a source,
which is loaded on demand. A *label* is a cell value that identifies something, such as a state or an action.
"""
