"""A Django application that keeps its connections to PostgreSQL open, and never checks them."""

import os

import redis
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

settings.configure(
    ALLOWED_HOSTS=["*"],
    MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="only for a test",
    TIME_ZONE="UTC",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
            "PASSWORD": os.environ["DB_PASSWORD"],
            "HOST": os.environ["DB_HOST"],
            "PORT": os.environ["DB_PORT"],
            "CONN_MAX_AGE": None,
            "ATOMIC_REQUESTS": True,
        }
    },
)
cache = redis.Redis(os.environ["REDIS_HOST"], int(os.environ["REDIS_PORT"]))


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        rows = cursor.fetchall() if cursor.description else []
    return HttpResponse("\n".join(str(value) for (value,) in rows))


def add(_):
    cache.incr("entries")
    return sql("INSERT INTO entries DEFAULT VALUES RETURNING id")


urlpatterns = [
    path("create", lambda _: sql("CREATE TABLE entries (id bigserial PRIMARY KEY)")),
    path("add", add),
    path("list", lambda _: sql("SELECT id FROM entries")),
    path("work_mem", lambda _: sql("SHOW work_mem")),
    path("address", lambda _: HttpResponse(f"{os.environ['DB_HOST']} {os.environ['DB_PORT']}")),
    path("healthz", lambda _: sql("SELECT 1")),
]
application = get_wsgi_application()
