//! Compose files as fleet files.

mod loading;
mod safety;
mod services;

use std::fs;

use kit::{Scratch, items};

use crate::{fleet, run, scratch, text};

const COMPOSE: &str = include_str!("import/compose.yaml");

fn with_project(compose: impl AsRef<[u8]>) -> Scratch {
    let scratch = scratch();
    scratch.write("shop/compose.yaml", compose);
    for (name, content) in [
        (".env", "TAG=v7\nDB_PASSWORD=hunter2\nREGION=\"eu\"\n"),
        ("worker.env", "QUEUES=mail\n"),
        ("admin.env", "PORT=80\nWEB_URL=http://web:3000/admin\nSESSION_SECRET=hunter3\n"),
        ("nginx.conf", "events {}\n"),
        ("admin/Dockerfile", "FROM php:8-apache\nCOPY src /var/www/html\n"),
        ("admin/src/index.php", "<?php new Redis(['host' => 'redis']);\n"),
        ("settings.ini", "[shop]\n"),
        ("initdb/1.sql", "select 1;\n"),
    ] {
        scratch.write(&format!("shop/{name}"), content);
    }
    scratch
}

fn project_of(files: &[(&str, &str)]) -> Scratch {
    let scratch = scratch();
    files.iter().for_each(|(name, text)| _ = scratch.write(name, text));
    scratch
}

/// The services of the fleet file that the command writes.
#[track_caller]
fn imported(scratch: &Scratch, line: &str) -> toml::Value {
    run(scratch, &format!("{line} --force")).ok();
    run(scratch, "validate").ok();
    let text = fs::read_to_string(scratch.path("fleet.toml")).unwrap();
    text.parse::<toml::Table>().unwrap()["service"].clone()
}

/// Each key of each service in `expected` is just so. `"absent"` stands for one that it lacks.
#[track_caller]
fn assert_has(services: &toml::Value, expected: &str) {
    for (name, keys) in expected.parse::<toml::Table>().unwrap() {
        for (key, value) in keys.as_table().unwrap() {
            let value = Some(value).filter(|it| it.as_str() != Some("absent"));
            assert_eq!(services[&name].get(key), value, "{name}.{key} in {}", services[&name]);
        }
    }
}

#[test]
fn a_whole_stack_becomes_a_valid_fleet_file_that_says_what_is_missing() {
    // As Notepad saves it.
    let scratch = with_project(format!("\u{feff}{}", COMPOSE.replace('\n', "\r\n")));
    let imported = run(&scratch, "import shop/compose.yaml --json").ok().json();
    let written = fs::read_to_string(scratch.path("fleet.toml")).unwrap();
    expect_test::expect_file!["import/fleet.toml"].assert_eq(&written);
    run(&scratch, "validate").ok();

    let notes = items(&imported["notes"]);
    assert_eq!(notes.len(), written.lines().filter(|line| line.starts_with('#')).count());
    let note = notes.iter().find(|note| note["message"] == "`ipc`").unwrap();
    assert_eq!([text(&note["kind"]), text(&note["service"])], ["dropped", "web"]);
    let line = COMPOSE.lines().nth(note["line"].as_u64().unwrap() as usize - 1);
    assert!(line.unwrap().contains("ipc"));

    scratch.write("fleet.toml", "mine");
    run(&scratch, "import shop/compose.yaml").exits(2).says("fleet.toml exists").says("--force");
    assert_eq!(fs::read_to_string(scratch.path("fleet.toml")).unwrap(), "mine");
    run(&scratch, "import shop/compose.yaml --force --out shop/compose.yaml")
        .exits(2)
        .says("itself");
    run(&scratch, "import shop/compose.yaml --force --var TAG=v8")
        .ok()
        .says("line 33: Not carried over: `ipc`");
    run(&scratch, "validate --json").ok().says("shop/app:v8");
    run(&scratch, "import shop/compose.yaml --out shop/initdb/fleet.toml").ok();
    run(&scratch, "validate shop/initdb/fleet.toml").ok();
}

#[test]
fn a_bad_compose_file_is_refused_with_its_line_and_nothing_is_written() {
    let laughs =
        (1..30).map(|n| format!("x-{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)));
    let laughs = format!("x-0: &a0 ha\n{}", laughs.collect::<String>());
    let many: String = (0..2000).map(|number| format!("V{number}=1,")).collect();
    let service = |rest: &str| format!("services:\n  web:\n    {rest}\n");
    for (compose, error) in [
        (String::new(), "it has no `services`"),
        (service("image: \"open"), "not valid YAML"),
        (service("image: a\n    image: b"), "compose.yaml:4: the key \"image\" is here twice"),
        (service("image: app:${UNSET}"), "compose.yaml:3: no value for ${UNSET}"),
        (service("image: [a]"), "compose.yaml:3: expected a single value"),
        (service("image: a\n    command: echo 'open"), "compose.yaml:4: a quote is never closed"),
        (service("<<: *nowhere"), "compose.yaml:3: not valid YAML"),
        (service("image: a\n  Web:\n    image: b"), "would both be named web"),
        ("a: &a [*a]".into(), "within its own anchor"),
        (format!("a: {}{}", "[".repeat(99), "]".repeat(99)), "nested deeper"),
        (service(&format!("image: a\n    environment: [{many}]")), "the limit is 1000 settings"),
        (
            service("image: a\n    ports: [http]"),
            "compose.yaml:4: \"http\" is not a TCP or UDP port",
        ),
        (service("extends: web"), "compose.yaml:3: `extends` goes in a circle"),
        (service("extends: {file: gone.yaml, service: a}"), "there is no file gone.yaml"),
        (service("image: a\n    volumes_from: [web]"), "`volumes_from` goes in a circle"),
        (service("image:\u{a0}a\n    user: b"), "no-break space"),
        ("include: [compose.yaml]".into(), "compose.yaml:1: `include` goes in a circle"),
        (
            service("image: a\n    enviroment: {A: b}"),
            "compose.yaml:4: a Compose service has no key \"enviroment\"; did you mean \"environment\"?",
        ),
        (laughs, "with its aliases written out"),
        ("#".repeat(2 << 20), "over the limit of 1MiB"),
    ] {
        let scratch = with_project(compose);
        run(&scratch, "import shop/compose.yaml").exits(2).says(error);
        assert!(!scratch.path("fleet.toml").exists());
    }
}

#[test]
fn an_imported_stack_runs_and_its_services_find_each_other() {
    if !kit::docker::is_available() {
        return;
    }
    let image = kit::docker::Image::of_workload("v1", "");
    let fleet = fleet().nodes(1).start();
    let compose = format!(
        "x-app: &app {{ image: {}, stop_grace_period: 0s }}\n\
         services:\n  \
           web:\n    <<: *app\n    ports: ['8000:80']\n    depends_on: [api]\n    \
             environment: ['API_URL=http://api:4000/', 'TOKEN=${{TOKEN}}']\n  \
           api:\n    <<: *app\n",
        image.name
    );
    fleet.write("docker-compose.yml", compose);
    fleet.write("token", "hunter2");
    run(&fleet, "import").ok().says("tidewall secret set TOKEN").says("web.localhost");
    run(&fleet, "secret set TOKEN --file token --yes").ok();
    run(&fleet, "apply --yes").ok();
    assert_eq!(fleet.get("web.localhost", "/env?TOKEN").body, "hunter2");
    let call = ["exec", "web", "--", "sh", "-c", "busybox wget -qO- ${API_URL}env?PORT"];
    assert_eq!(fleet.run(&call).ok().stdout, "4000");
}

#[test]
fn env_files_are_read_as_compose_reads_them_and_no_password_is_copied() {
    let scratch = crate::scratch();
    scratch
        .write(".env", "ZONE=eu\nPLACE=$ZONE-1\nPG=hunter2\nDSN=db://app:hunter2@elsewhere/shop\n");
    scratch.write(
        "job.env",
        "NAME=shop\nURL=/$NAME/$PLACE\nPRICE=$$5\nTEXT='$NAME'\nESCAPED=\"\\$NAME\"\nZONE\nUNSET\n\
         QUOTE='it\\'s'\nCOLON: a=b\n",
    );
    scratch.write("compose.yaml", "services:\n  db: {image: 'db:1', expose: [5432]}\n  job:\n    image: job:1\n    env_file: job.env\n    \
environment: ['POSTGRES_PASSWORD=${PG}', 'A=${DSN}', 'B=db://app:${PG}@elsewhere', 'DB_HOST=db:5432']\n");
    scratch.run(&["import"]).ok();
    let text = std::fs::read_to_string(scratch.path("fleet.toml")).unwrap();
    let expected = toml::toml! {
        NAME = "shop"
        URL = "/shop/eu-1"
        PRICE = "$5"
        TEXT = "$NAME"
        ESCAPED = "$NAME"
        ZONE = "eu"
        B = "db://app:${PG}@elsewhere"
        DB_HOST = "db:5432"
        QUOTE = "it's"
        COLON = "a=b"
    };
    assert_eq!(text.parse::<toml::Table>().unwrap()["service"]["job"]["env"], expected.into());
    assert!(!text.contains("hunter2"), "{text}");
}

#[test]
fn a_service_that_a_middleware_may_have_guarded_gets_no_route() {
    let scratch = crate::scratch();
    scratch.write(
        "compose.yaml",
        "services:\n  admin:\n    image: admin:1\n    ports: ['8080:80']\n    labels:\n\
\x20     - traefik.http.routers.a.rule=Host(`admin.example.com`)\n\
\x20     - traefik.http.routers.a.middlewares=auth@file\n",
    );
    scratch.run(&["import"]).ok().says("add `route = [\"admin.example.com\"]`");
    let file: toml::Table =
        std::fs::read_to_string(scratch.path("fleet.toml")).unwrap().parse().unwrap();
    assert_eq!(file["service"]["admin"].get("route"), None);
}
