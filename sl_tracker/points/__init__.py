"""The points table: its schema, its studies, and the reasons why rows are left out."""
