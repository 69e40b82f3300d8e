"""File → rows, with a module for each kind of file. A row stays unparsed where it can, so that workers share that."""
