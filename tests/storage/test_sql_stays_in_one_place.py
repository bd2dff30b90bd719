"""Only `safe_rl/storage/database` speaks SQL, and only its `sqlite` folder knows the engine."""

import ast
import re

import pytest

from helpers import ROOT

DATABASE = "safe_rl/storage/database/"
SQLITE = f"{DATABASE}sqlite/"
STATEMENT = re.compile(
    r"\b(SELECT\s|(INSERT|REPLACE) INTO|UPDATE \w+ SET|DELETE FROM|PRAGMA\s"
    r"|(CREATE|DROP|ALTER) (TABLE|INDEX))|^(BEGIN|COMMIT|ROLLBACK)\b"
)
SOURCES = {
    file.relative_to(ROOT).as_posix(): file.read_bytes()
    for folder in ("safe_rl", "agents", "envs")
    for file in (ROOT / folder).rglob("*.py")
}


def speaks_sql(source):
    """Whether the code holds the text of a statement, or hands any text to a database."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and STATEMENT.search(str(node.value)):
            return True
        if isinstance(node, ast.Attribute) and node.attr.startswith("execute"):
            return True
    return False


@pytest.mark.parametrize(
    "source",
    ['query = f"SELECT * FROM {table}"', 'x = "PRAGMA query_only = ON"', "database.execute(text)"],
)
def test_the_search_for_sql_finds_it(source):
    assert speaks_sql(source)


def test_all_sql_is_in_the_database_package():
    speakers = [file for file, source in SOURCES.items() if speaks_sql(source)]
    assert speakers
    assert [file for file in speakers if not file.startswith(DATABASE)] == []


def test_only_one_folder_uses_sqlite_itself():
    peculiar = re.compile(rb"\bsqlite3\b|\bPRAGMA\b")
    users = [file for file, source in SOURCES.items() if peculiar.search(source)]
    assert users
    assert [file for file in users if not file.startswith(SQLITE)] == []


def test_only_one_folder_imports_psycopg():
    users = [file for file, source in SOURCES.items() if b"import psycopg" in source]
    assert users == [f"{DATABASE}postgres/connections.py"]
