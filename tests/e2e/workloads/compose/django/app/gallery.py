"""Takes uploads, which a worker then reads from the same folder. Run by itself, it migrates."""

import os
from pathlib import Path

from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

RELEASE = 1
UPLOADS = Path("/uploads")

settings.configure(
    ROOT_URLCONF=__name__,
    SECRET_KEY="unused",
    ALLOWED_HOSTS=["*"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "db",
            "NAME": "postgres",
            "USER": "postgres",
            "PASSWORD": os.environ["POSTGRES_PASSWORD"],
        }
    },
)
application = get_wsgi_application()
app = Celery(broker=os.environ["CELERY_BROKER_URL"])


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


@app.task(ignore_result=True)
def convert(number):
    upload = UPLOADS / f"{number}.original"
    upload.with_suffix(".small").write_bytes(upload.read_bytes()[:4])


def upload(request):
    number = query("insert into uploads default values returning id")
    (UPLOADS / f"{number}.original").write_bytes(request.body)
    convert.delay(number)
    return HttpResponse("stored")


def report(request):
    rows, files = query("select count(*) from uploads"), len(list(UPLOADS.glob("*.original")))
    last = UPLOADS / f"{query('select max(id) from uploads')}.small"
    return HttpResponse(f"release {RELEASE}: {rows} rows, {files} files, converted: {last.exists()}")


urlpatterns = [path("upload", upload), path("report", report)]

if __name__ == "__main__":
    query("create table if not exists uploads (id serial primary key)")
