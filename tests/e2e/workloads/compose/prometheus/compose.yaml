name: metrics

services:
  prometheus:
    image: ${IMAGES}-prometheus
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    ports:
      - 9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - data:/prometheus
    healthcheck:
      test: ["CMD", "wget", "-qO-", "http://localhost:9090/-/ready"]

  exporter:
    image: ${IMAGES}-exporter
    container_name: node-exporter
    command: --collector.disable-defaults --collector.time
    read_only: true
    cap_drop: [ALL]
    environment:
      RELEASE: ${RELEASE:-1}

volumes:
  data:
