version: "3.9"
name: Shop

x-base: &base
  image: registry.example.com/shop/app:${TAG:-latest}
  restart: unless-stopped
  init: true
  environment: &environment
    DATABASE_URL: postgres://postgres:${DB_PASSWORD}@db:5432/shop
    REDIS_URL: redis://redis/0
    VERSION: 1.10
    DEBUG: false
    GREETING: 'costs $$5, says $${USER}'

services:
  traefik:
    image: traefik:v3
    ports: ["80:80", "443:443"]

  web:
    <<: *base
    command: bundle exec puma --tag "the shop"
    user: "1000:1000"
    environment:
      <<: *environment
      DEBUG: true
      PORT: 3000
      API_TOKEN:
      REGION: ${REGION:?set it}
    expose: [3000, 9394]
    stop_grace_period: 1m30s
    cap_add: [NET_ADMIN]
    ipc: host
    depends_on:
      db: { condition: service_healthy }
      migrate: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, curl, -f, "http://localhost:3000/up"]
      interval: 10s
      retries: 5
    deploy:
      replicas: 3
      resources:
        limits: { cpus: "0.5", memory: 512M }
        reservations: { memory: 128M }
      placement:
        constraints: [node.labels.zone == a, node.role == worker]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
    secrets:
      - master_key
    configs:
      - source: settings
        target: /app/settings.ini
    labels:
      - traefik.enable=true
      - traefik.http.routers.plain.rule=Host(`shop.example.com`)
      - traefik.http.routers.shop.rule=Host(`shop.example.com`)
      - traefik.http.routers.shop.tls.certresolver=acme
      - traefik.http.routers.api.rule=Host(`example.com`) && PathPrefix(`/api`)
      - traefik.http.routers.api.middlewares=strip,zip
      - traefik.http.middlewares.strip.stripprefix.prefixes=/api
      - traefik.http.middlewares.zip.compress=true

  worker:
    <<: [*base]
    entrypoint: []
    command: [sidekiq, --redis, "redis:6379"]
    env_file: worker.env
    environment:
      - PGHOST=db
      - PGPORT=5432
      - PGUSER=db
    mem_limit: 1073741824

  migrate:
    <<: *base
    command: rails db:migrate

  Admin.UI:
    build: ./admin
    env_file:
      - path: admin.env
    ports:
      - target: 80
        published: 8081
      - 53:53/udp
    volumes: ["./admin/src:/var/www/html"]

  db:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${DB_PASSWORD}
    ports: ["5432:5432"]
    healthcheck:
      test: pg_isready -U $$POSTGRES_USER
    volumes:
      - pgdata:/var/lib/postgresql/data
      - ./initdb:/docker-entrypoint-initdb.d
      - type: bind
        source: /mnt/backups
        target: /backups

  redis:
    image: redis:7
    stop_grace_period: soon
    volumes: ["./redis-data:/data"]

  git:
    image: gitea/gitea
    ports:
      - 2222:22
    volumes: ["/var/run/docker.sock:/var/run/docker.sock"]

  debug:
    image: busybox
    profiles: [tools]

volumes:
  pgdata:
secrets:
  master_key:
    file: ./master.key
configs:
  settings:
    file: ./settings.ini
