"""Two sites of other people's software, each with a cheap and an expensive kind of request."""

import contextlib
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import servers

ROWS = 1_000_000
NUMBERS = f"WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {ROWS})"


@dataclass
class Site:
    """In the paths, `{}` stands for a number."""

    start: Callable[[], contextlib.AbstractContextManager[int]]
    cheap: str
    expensive: str
    cookie: str = "none=1"


def datasette(folder: Path) -> Site:
    """Datasette with its default settings: rows by their key, and searches of the whole table."""
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as database:
        database.executescript(f"""
            CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT);
            {NUMBERS} INSERT INTO items SELECT n, 'the item with the number ' || n FROM numbers;""")

    def start() -> contextlib.AbstractContextManager[int]:
        port = servers.free_port()
        return servers.running([sys.executable, "-m", "datasette", folder / "shop.db", f"--port={port}"], port)

    return Site(start, "/shop/items/{}.json", "/shop/items.json?name__contains=no-{}")


DJANGO_SETUP = f"""
from django.contrib.auth.models import User
from django.db import connection
from django.test import Client
connection.cursor().execute('''{NUMBERS} INSERT INTO auth_user
    (username, email, password, first_name, last_name, is_superuser, is_staff, is_active, date_joined)
    SELECT 'user' || n, n || '@example.com', '!', '', '', 0, 0, 1, '2020-01-01' FROM numbers''')
client = Client()
client.force_login(User.objects.create_superuser("admin"))
print("sessionid=" + client.cookies["sessionid"].value)
"""


def django(folder: Path) -> Site:
    """The admin site of a new Django project, under gunicorn with four workers: a user's history, and searches."""
    subprocess.run([sys.executable, "-m", "django", "startproject", "shop", folder], check=True)
    with (folder / "shop" / "settings.py").open("a") as settings:
        settings.write("DEBUG = False\nALLOWED_HOSTS = ['*']\n")
    manage = [sys.executable, str(folder / "manage.py")]
    subprocess.run([*manage, "migrate", "--verbosity=0"], check=True)
    cookie = subprocess.check_output([*manage, "shell", "-c", DJANGO_SETUP], text=True).split()[-1]

    def start() -> contextlib.AbstractContextManager[int]:
        port = servers.free_port()
        options = [f"--chdir={folder}", "--workers=4", f"--bind=127.0.0.1:{port}", "shop.wsgi"]
        return servers.running([sys.executable, "-m", "gunicorn", *options], port)

    return Site(start, "/admin/auth/user/{}/history/", "/admin/auth/user/?q=no-{}", cookie)


SITES = {"datasette": datasette, "django": django}
