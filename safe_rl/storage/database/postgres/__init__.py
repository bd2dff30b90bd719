"""Running a record on a PostgreSQL server, through psycopg, which loads on first use."""
