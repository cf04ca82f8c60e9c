"""A WSGI application on SQLite. A POST adds a row, and answers with its id."""

import sqlite3


def application(request, start_response):
    request["wsgi.input"].read()
    database = sqlite3.connect("data/notes.db", timeout=30)
    with database:
        database.execute("CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY)")
        if request["REQUEST_METHOD"] == "POST":
            answer = database.execute("INSERT INTO notes DEFAULT VALUES").lastrowid
        else:
            [(answer,)] = database.execute("SELECT count(*) FROM notes")
    database.close()
    body = str(answer).encode()
    start_response("200 OK", [("content-length", str(len(body)))])
    return [body]
