"""Images in class folders, archives and lists."""
