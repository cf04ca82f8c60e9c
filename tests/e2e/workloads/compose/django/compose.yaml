name: gallery

x-app: &app
  build:
    context: app
    args:
      BASE: ${IMAGES}-python
  environment:
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    CELERY_BROKER_URL: redis://redis/0
  volumes:
    - uploads:/uploads

services:
  web:
    <<: *app
    command: gunicorn --bind 0.0.0.0:8000 --threads 4 gallery:application
    ports:
      - "8000:8000"
    depends_on:
      migrate:
        condition: service_completed_successfully

  worker:
    <<: *app
    command: python3 -m celery --app gallery worker --pool solo --without-mingle --without-gossip
    depends_on:
      - redis

  migrate:
    <<: *app
    command: python3 gallery.py
    depends_on:
      db:
        condition: service_healthy

  db:
    image: ${IMAGES}-postgres
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - pgdata:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready -h localhost -U postgres
      interval: 1s
      retries: 30

  redis:
    image: ${IMAGES}-redis
    command: redis-server --protected-mode no --save ""

volumes:
  uploads:
  pgdata:
