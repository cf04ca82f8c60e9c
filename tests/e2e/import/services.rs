//! What Compose leaves unsaid and a fleet file must say: who calls whom, where, and what is data.

use super::{assert_has, imported, project_of};
use crate::run;

#[test]
fn a_service_uses_those_that_it_names_anywhere_and_no_address_is_rewritten() {
    let scratch = project_of(&[
        (
            "compose.yaml",
            "services:
  proxy: {image: nginx, ports: ['80:80'], volumes: ['./site.conf:/etc/nginx/conf.d/a.conf:ro']}
  app: {build: app, links: ['cache:sessions'], environment: {DB_HOST: pg, SEARCH: 'http://search:7000'}}
  db: {image: 'postgres:17', container_name: pg, environment: {POSTGRES_USER: app}}
  cache: {image: 'memcached:1'}
  queue: {image: 'broker:1', command: --advertise queue:7100}
  search: {image: 'search:1'}
  apart: {image: 'apart:1', networks: [other], command: 'ping app'}",
        ),
        ("site.conf", "# proxy_pass http://search:7000;\nfastcgi_pass app:9001;\n"),
        ("app/Dockerfile", "FROM scratch\n"),
        ("app/src/jobs.py", "connect('queue:7100')\n"),
        ("app/node_modules/x/index.js", "fetch('http://proxy')\n"),
    ]);
    assert_has(
        &imported(&scratch, "import"),
        r#"proxy = { uses = ["app"], port = 80, route = "proxy.localhost" }
        app = { uses = ["db", "cache", "queue", "search"], port = 9001, env = { DB_HOST = "pg", SEARCH = "http://search:7000" } }
        db = { uses = "absent", port = 5432, aliases = ["pg"] }
        cache = { port = 11211, aliases = ["sessions"] }
        queue = { port = 7100, hostname = "queue" }
        apart = { uses = "absent", port = false }"#,
    );
}

#[test]
fn a_service_is_a_worker_unless_something_shows_that_it_listens() {
    let scratch = project_of(&[
        (
            "compose.yaml",
            "x-app: &app {build: ., environment: {PORT: 8000}}
services:
  web: {<<: *app, ports: ['80:8000', '127.0.0.1:9229:9229', '514:5514/udp']}
  worker: {<<: *app, command: celery worker}
  flower: {<<: *app, command: celery flower, depends_on: [worker, web]}
  checked: {image: 'checked:1', healthcheck: {test: 'wget -qO- localhost:7000/up'}}
  backup: {image: 'postgres:17', command: sleep 1d}
  agent: {image: 'agent:1', network_mode: host}",
        ),
        ("Dockerfile", "FROM scratch\nEXPOSE 8000\nHEALTHCHECK CMD curl localhost:8000\n"),
    ]);
    assert_has(
        &imported(&scratch, "import"),
        r#"worker = { port = false, health = "absent" }
        flower = { port = false, uses = ["web"] }
        checked = { port = 7000, protocol = "http" }
        backup = { port = false }
        agent = { port = false, persistent = true, health = "absent" }
        [web]
        image.build = "."
        health.image = true
        route = ["web.localhost", { tcp = "127.0.0.1:9229", port = "tcp-9229" }]
        ports.http = 8000
        ports.tcp-9229 = { port = 9229, optional = true }
        ports.udp-5514 = { port = 5514, protocol = "udp", published = "0.0.0.0:514" }"#,
    );
}

#[test]
fn mounts_become_volumes_files_or_mounts_and_no_data_is_lost_in_silence() {
    let scratch = project_of(&[
        (
            "compose.yaml",
            "services:
  proxy:
    image: proxy:1
    volumes: ['media:/srv/media:ro', './exports:/srv/exports:ro', './site:/usr/share/html', '/mnt/nfs:/nfs:ro']
    configs: [{source: motd, target: /etc/motd}]
  app:
    build: app
    volumes: ['./app:/app', '/app/node_modules', 'media:/app/media', './exports:/exports', '/spool']
  home:
    image: home:1
    scale: 2
    volumes: ['./home:/opt/home', '/srv/films:/films', {type: tmpfs, target: /tmp}]
  copier: {image: 'copier:1', scale: 2, volumes_from: ['home:ro']}
configs:
  motd: {content: hello}",
        ),
        ("site/index.html", "<p>\n"),
        ("app/Dockerfile", "FROM scratch\nCOPY . /app\n"),
        ("app/local.sqlite3", ""),
        ("home/settings.yaml", "a: 1\n"),
        ("home/history/events.db", ""),
    ]);
    run(&scratch, "import")
        .ok()
        .says("app/local.sqlite3 looks like data")
        .says("it has one replica");
    assert_has(
        &imported(&scratch, "import"),
        r#"[proxy]
        volumes.media = { at = "/srv/media", from = "app", read_only = true, from_image = true }
        volumes.exports = { at = "/srv/exports", from = "app", read_only = true }
        files."/usr/share/html" = { from = "site", writable = true }
        files."/etc/motd" = "fleet.files/proxy.1.motd"
        mounts."/nfs" = { host_path = "/mnt/nfs", read_only = true }
        [app]
        files = "absent"
        volumes.media = { at = "/app/media", from_image = true }
        volumes.spool = { at = "/spool", from_image = true }
        volumes.exports = "/exports"
        [home]
        replicas = "absent"
        volumes = { home = "/opt/home", films = { at = "/films", host_path = "/srv/films" } }
        tmpfs = ["/tmp"]
        [copier]
        replicas = 2
        volumes.home = { at = "/opt/home", from = "home", read_only = true }"#,
    );
    assert_eq!(std::fs::read_to_string(scratch.path("fleet.files/proxy.1.motd")).unwrap(), "hello");
}

#[test]
fn container_options_keep_their_names() {
    let scratch = project_of(&[(
        "compose.yaml",
        "services:
  model:
    image: model:1
    shm_size: 1gb
    read_only: true
    privileged: false
    ulimits: {nofile: {soft: 1024, hard: 4096}, memlock: -1}
    sysctls: [net.core.somaxconn=1024]
    extra_hosts: {host.docker.internal: host-gateway}
    deploy: {resources: {reservations: {devices: [{capabilities: [gpu], count: 1}]}}}",
    )]);
    assert_has(
        &imported(&scratch, "import"),
        r#"[model]
        shm_size = "1gb"
        read_only = true
        privileged = "absent"
        ulimits = { nofile = { soft = 1024, hard = 4096 }, memlock = -1 }
        sysctls."net.core.somaxconn" = "1024"
        extra_hosts = ["host.docker.internal=host-gateway"]
        gpus = [{ capabilities = ["gpu"], count = "1" }]"#,
    );
}
