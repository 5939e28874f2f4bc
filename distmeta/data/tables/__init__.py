"""Tables in which a column names the task of each row."""
