"""The two kinds of stored file: portable zips (`archive`), and a record's database (`database`)."""
