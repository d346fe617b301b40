"""Services of the interpreter and the operating system: imports, random streams, threads and processes."""
