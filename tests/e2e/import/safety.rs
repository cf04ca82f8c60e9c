//! What must not go wrong in silence: paths, passwords, private routes and data.

use super::{assert_has, imported, project_of};
use crate::run;

#[test]
fn variables_in_env_files_have_their_values_or_are_named() {
    let scratch = project_of(&[
        (".env", "DATA=${PWD}/data\nMINE=${HOME}/mine\nSITE=${ZONE}.test\nDISK=${ROOT}/a\n"),
        ("a.env", "A=${LOST}\nB=${NEEDED:?say}\n"),
        (
            "compose.yaml",
            "name: My.Shop
services:
  db:
    image: db:1
    env_file: a.env
    environment: [SITE, 'P=${COMPOSE_PROJECT_NAME}']
    volumes: ['${DATA}:/var/lib/mysql', '${MINE}:/mine', 'disk:/disk']
volumes: {disk: {driver_opts: {o: bind, device: '${DISK}'}}}",
        ),
    ]);
    run(&scratch, "import").exits(2).says("no value for ${ROOT} (compose.yaml:8)");
    run(&scratch, "import --var ROOT=/srv").exits(2).says("a.env: B: no value for ${NEEDED}");
    let line = "import --var ROOT=/srv --var NEEDED=b";
    run(&scratch, line).ok().says("has them: ZONE").says("has them: LOST");
    assert_has(
        &imported(&scratch, line),
        r#"[db]
        env = { A = "", B = "b", P = "myshop", SITE = ".test" }
        volumes = { mysql = "/var/lib/mysql", mine = "/mine", disk = { at = "/disk", host_path = "/srv/a" } }"#,
    );
    scratch.write(".env", "A=${B:?}\n");
    run(&scratch, line).exits(2).says(".env: A: no value for ${B}");

    let copies: String = (0..20).map(|number| format!("V{number}=$BIG\n")).collect();
    for file in [".env", "a.env"] {
        scratch.write(".env", "DISK=/a\nDATA=/b\nMINE=/c\n");
        scratch.write(file, format!("BIG={}\n{copies}", "x".repeat(100_000)));
        run(&scratch, line).exits(2).says("together are over the limit of 1MiB");
    }
}

#[test]
fn the_working_folder_and_the_home_folder_are_the_same_in_every_file() {
    let scratch = project_of(&[
        ("compose.yaml", "include: [part/compose.yaml, '~/more.yaml']"),
        (
            "part/compose.yaml",
            "services: {a: {image: 'a:1', env_file: '${HOME}/a.env', volumes: ['${PWD}/a.ini:/a.ini:ro']}}",
        ),
        ("a.ini", "[a]\n"),
        ("me/a.env", "A=1\n"),
        ("me/more.yaml", "services: {b: {build: ~/b}}"),
        ("me/b/Dockerfile", "FROM scratch\n"),
    ]);
    let home = scratch.path("me").canonicalize().unwrap();
    let output = scratch.command(&["import"]).env("HOME", home).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = std::fs::read_to_string(scratch.path("fleet.toml")).unwrap();
    assert_has(
        &text.parse::<toml::Table>().unwrap()["service"],
        r#"a = { env_file = ["me/a.env"], files."/a.ini" = "a.ini" }
        b.image.build = "me/b""#,
    );
}

#[test]
fn a_password_is_a_secret_of_its_own_or_has_a_note() {
    let scratch = project_of(&[
        (".env", "DB_PASSWORD=p\nDSN=app:${DB_PASSWORD}@tcp(x)/app\nURL=db://a:b@x\nNPM_TOKEN=t\n"),
        ("a.env", "PORT=80\nSECRET_KEY=one\n"),
        ("b.env", "PORT=80\nSECRET_KEY=two\nSIGN=v1:${SECRET_KEY}\n"),
        ("Dockerfile", "FROM scratch\n"),
        (
            "compose.yaml",
            "services:
  a: {image: 'a:1', env_file: a.env, environment: [DSN], command: '--db ${URL}'}
  b: {build: {args: {AUTH: '${NPM_TOKEN}'}}, env_file: b.env, environment: ['D=${DSN}']}
  c: {image: 'c:1', environment: {DB_PASSWORD: own, U: 'x:${DB_PASSWORD}'}}",
        ),
    ]);
    run(&scratch, "import")
        .ok()
        .says("the value of URL is written into a command")
        .says("the build's AUTH is written out")
        .says("secret set B_SECRET_KEY");
    assert_has(
        &imported(&scratch, "import"),
        r#"a.secrets = { DSN = "DSN", SECRET_KEY = "A_SECRET_KEY" }
        b.secrets = { D = "DSN", SECRET_KEY = "B_SECRET_KEY", B_SECRET_KEY = "B_SECRET_KEY" }
        b.env = { SIGN = "v1:${B_SECRET_KEY}" }
        c.env = { DB_PASSWORD = "own", U = "x:${DB_PASSWORD_SECRET}" }"#,
    );
}

#[test]
fn what_traefik_kept_private_gets_no_route() {
    let service = |name: &str, entry_point: &str, more: &str| {
        format!(
            "  {name}: {{image: 'a:1', labels: ['traefik.http.routers.{name}.rule=Host(`{name}.test`)', \
             traefik.http.routers.{name}.entrypoints={entry_point}, {more}]}}\n"
        )
    };
    let on = "traefik.enable=true";
    let services =
        [("open", "web", on), ("vpn", "vpn", on), ("auth", "https", on), ("off", "web", "")];
    let services = services.map(|(name, at, more)| service(name, at, more)).concat();
    for setup in [
        "command: [--providers.docker.exposedByDefault=false, --entryPoints.https.http.middlewares=a@file]",
        "environment: [TRAEFIK_PROVIDERS_DOCKER_EXPOSEDBYDEFAULT=false, TRAEFIK_ENTRYPOINTS_HTTPS_HTTP_MIDDLEWARES=a]",
        "volumes: ['./t.yml:/etc/traefik/traefik.yml']",
        "volumes: ['./t:/etc/traefik']",
    ] {
        let scratch = project_of(&[
            (
                "compose.yaml",
                &format!("services:\n  edge: {{image: traefik, {setup}}}\n{services}"),
            ),
            (
                "t.yml",
                "providers: {docker: {exposedByDefault: false}}\nentryPoints: {https: {http: {middlewares: [a]}}}",
            ),
            (
                "t/traefik.toml",
                "providers.docker.exposedByDefault = false\nentryPoints.https.http.middlewares = ['a']",
            ),
        ]);
        assert_has(
            &imported(&scratch, "import"),
            "open.route = 'open.test'\nvpn.route = 'absent'\nauth.route = 'absent'\noff.route = 'absent'",
        );
    }
}

#[test]
fn data_within_other_mounts_and_on_the_host_is_kept_or_has_a_note() {
    let scratch = project_of(&[
        (
            "compose.yaml",
            "services:
  app: {image: 'app:1', volumes: ['./data:/data']}
  front: {image: 'front:1', volumes: ['./data/uploads:/srv:ro', './data/list.txt:/list.txt:ro']}
  built: {build: src, volumes: ['./src:/app', /app/uploads, /app/.venv]}
  host:
    image: host:1
    volumes:
      - /srv/app/app.db:/data/app.db
      - /srv/example.com:/var/www/example.com
      - /var/lib/docker/volumes/x/_data:/var/lib/mysql",
        ),
        ("data/uploads/a.png", ""),
        ("data/list.txt", "a\n"),
        ("src/Dockerfile", "FROM scratch\nCOPY . /app\n"),
    ]);
    run(&scratch, "import")
        .ok()
        .says("To do: data/list.txt is within data")
        .says("limited to one replica, and each update pauses it")
        .says("/app/.venv is no volume")
        .says("To do: what it writes to /srv/app/app.db");
    assert_has(
        &imported(&scratch, "import"),
        r#"app.volumes = { data = "/data", uploads = "/data/uploads" }
        front.volumes.uploads = { at = "/srv", from = "app", read_only = true }
        built.volumes.uploads = { at = "/app/uploads", from_image = true }
        [host.volumes]
        example-com = { at = "/var/www/example.com", host_path = "/srv/example.com" }
        mysql = { at = "/var/lib/mysql", host_path = "/var/lib/docker/volumes/x/_data" }"#,
    );
}

#[test]
fn long_names_and_accents_give_valid_names() {
    let long = "v".repeat(59);
    for accented in ["\u{e9}", "e\u{301}"] {
        let compose = format!(
            "name: r{accented}seau\nservices: {{a: {{image: 'a:1', volumes: ['{long}-a:/a:nocopy', '{long}_b:/b:nocopy']}}}}"
        );
        let scratch = project_of(&[("compose.yaml", &compose)]);
        run(&scratch, "import").ok().says("project r-seau,");
        let expected = format!("a.volumes = {{ {long} = '/a', {long}-2 = '/b' }}");
        assert_has(&imported(&scratch, "import"), &expected);
    }
}

#[test]
fn a_traefik_that_is_published_on_one_address_gives_no_route() {
    for (ports, route) in [("127.0.0.1:80:80", "absent"), ("80:80", "a.test")] {
        let compose = format!(
            "services:
  edge: {{image: traefik, ports: ['{ports}', '127.0.0.1:8080:8080']}}
  a: {{image: 'a:1', labels: ['traefik.http.routers.a.rule=Host(`a.test`)']}}"
        );
        let scratch = project_of(&[("compose.yaml", &compose)]);
        assert_has(&imported(&scratch, "import"), &format!("a.route = '{route}'"));
    }
}

#[test]
fn a_file_that_the_build_ignores_is_shipped_and_a_frozen_copy_of_data_has_a_note() {
    let compose = "services:
  app: {build: src, volumes: ['./src/app.ini:/app/app.ini:ro'], later_key: 1}
  db: {image: 'db:1', volumes: ['./data/pg:/var/lib/postgresql/data']}
  backup: {image: 'backup:1', volumes: ['./data:/backup:ro']}";
    let scratch = project_of(&[
        ("compose.yaml", compose),
        ("src/Dockerfile", "FROM scratch\nCOPY . /app\n"),
        ("src/.dockerignore", "*.ini\n"),
        ("src/app.ini", "[app]\n"),
        ("data/pg/PG_VERSION", "17\n"),
    ]);
    run(&scratch, "import").ok().says("To do: data/pg is within data").says("`later_key`");
    assert_has(&imported(&scratch, "import"), "app.files = { '/app/app.ini' = 'src/app.ini' }");
}
