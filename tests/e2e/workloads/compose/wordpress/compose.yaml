name: blog

services:
  db:
    image: ${IMAGES}-mariadb
    restart: always
    command: --innodb-buffer-pool-size=32M
    environment:
      MARIADB_DATABASE: wordpress
      MARIADB_USER: wordpress
      MARIADB_PASSWORD: ${DB_PASSWORD}
    volumes:
      - db_data:/var/lib/mysql
    healthcheck:
      test: ["CMD", "mariadb", "-e", "select 1"]
      interval: 2s
      retries: 30

  wordpress:
    image: ${IMAGES}-wordpress
    restart: always
    depends_on:
      db:
        condition: service_healthy
    environment:
      WORDPRESS_DB_HOST: db
      WORDPRESS_DB_NAME: wordpress
      WORDPRESS_DB_USER: wordpress
      WORDPRESS_DB_PASSWORD: ${DB_PASSWORD}
      RELEASE: ${RELEASE:-1}
    volumes:
      - site:/var/www/html

  nginx:
    image: ${IMAGES}-nginx
    restart: always
    depends_on:
      - wordpress
    ports:
      - "8080:80"
    volumes:
      - site:/var/www/html:ro
      - ./nginx:/etc/nginx/conf.d

volumes:
  db_data:
  site:
