//! Several files, profiles and variables, as Compose puts them together.

use super::{assert_has, imported, project_of};
use crate::run;

const BASE: &str = "services:
  web:
    image: web:1
    command: [serve, --slow]
    environment: [A=1, B=1, C=1]
    ports: ['7001:7001']
    cap_add: [CHOWN]
    dns: 10.0.0.1
    volumes: ['old:/data', 'logs:/logs:nocopy']
    healthcheck: {test: [CMD, a], interval: 3s}
";

#[test]
fn an_override_file_is_merged_by_the_rules_of_each_key() {
    let more = "services:
  web:
    command: serve --fast
    environment: {B: 2, C: !reset null}
    ports: [{target: 7001, published: '7001'}, '7002:7002']
    cap_add: [KILL, CHOWN]
    dns: !override [10.0.0.2]
    volumes: [{type: volume, source: new, target: /data/}]
    healthcheck: {test: [CMD, b]}
";
    let scratch = project_of(&[
        ("compose.yaml", BASE),
        ("compose.override.yml", more),
        ("last.yaml", "services: {web: {image: 'web:2', ports: !reset []}}"),
    ]);
    for line in ["import", "import compose.yaml", "import -f compose.yaml -f compose.override.yml"]
    {
        assert_has(
            &imported(&scratch, line),
            r#"[web]
            command = ["serve", "--fast"]
            env = { A = "1", B = "2" }
            route = [{ tcp = 7001 }, { tcp = 7002, port = "tcp-7002" }]
            cap_add = ["CHOWN", "KILL"]
            dns = ["10.0.0.2"]
            volumes = { new = { at = "/data", from_image = true }, logs = "/logs" }
            health = { command = ["b"], interval = "3s" }"#,
        );
    }
    let unmerged = "web.command = ['serve', '--slow']\n";
    assert_has(&imported(&scratch, "import -f compose.yaml"), unmerged);
    let last = format!("{unmerged}web.image = 'web:2'\nweb.route = 'absent'");
    assert_has(&imported(&scratch, "import compose.yaml last.yaml"), &last);
    scratch.write(".env", "COMPOSE_FILE=compose.yaml:last.yaml\n");
    assert_has(&imported(&scratch, "import"), &last);
}

#[test]
fn what_is_extended_or_included_keeps_the_paths_and_variables_of_its_own_file() {
    let scratch = project_of(&[
        (
            "compose.yaml",
            "include: [data/compose.yaml]
services:
  web: {extends: {file: common/base.yaml, service: app}, environment: {B: 2}, depends_on: [db]}
  twin: {extends: web, user: !reset null}",
        ),
        (".env", "SIZE=large\n"),
        (
            "common/base.yaml",
            "services:
  root: {image: 'app:1', user: app}
  app: {extends: root, environment: [A=1, B=1], volumes: ['./app.ini:/app.ini:ro']}",
        ),
        ("common/app.ini", "[app]\n"),
        (
            "data/compose.yaml",
            "services: {db: {image: 'mysql:$TAG', command: --$SIZE, env_file: db.env}}",
        ),
        ("data/.env", "TAG=8\nSIZE=small\n"),
        ("data/db.env", "X=1\n"),
    ]);
    assert_has(
        &imported(&scratch, "import"),
        r#"web = { user = "app", env = { A = "1", B = "2" }, files."/app.ini" = "common/app.ini" }
        twin = { user = "absent", image = "app:1", uses = ["db"] }
        db = { image = "mysql:8", command = ["--large"], env_file = ["data/db.env"] }"#,
    );
}

#[test]
fn profiles_are_chosen_by_flag_or_in_dot_env() {
    let scratch = project_of(&[(
        "compose.yaml",
        "services: {a: {image: 'a:1'}, b: {image: 'b:1', profiles: [x]}, c: {image: 'c:$TAG', profiles: [y]}}",
    )]);
    let names =
        |line| imported(&scratch, line).as_table().unwrap().keys().cloned().collect::<String>();
    assert_eq!([names("import"), names("import --profile x")], ["a", "ab"]);
    run(&scratch, "import --force").ok().says("the service b, which needs --profile x");
    scratch.write(".env", "COMPOSE_PROFILES=y\nTAG=1\n");
    assert_eq!(
        ["import", "import --profile x", "import --profile *"].map(names),
        ["ac", "ab", "abc"]
    );
}

#[test]
fn missing_variables_are_named_at_once_and_optional_ones_stay_empty() {
    let scratch = project_of(&[(
        "compose.yaml",
        "services:
  web:
    image: web:${TAG}
    command: serve ${FLAGS}
    user: ${UID}:${GID}
    volumes: ['${DATA}/web:/data']
    environment: ['ZONE=${ZONE:?pick one}', 'MAIL=${MAIL}', 'API_KEY=${API_KEY}', PROXY]",
    )]);
    run(&scratch, "import").exits(2).says(
        "no value for ${DATA} (compose.yaml:6), ${TAG} (compose.yaml:3), ${ZONE} (compose.yaml:7: pick one).",
    );
    let line = "import --var TAG=1 --var DATA=. --var ZONE=eu";
    run(&scratch, line).ok().says("has them: FLAGS, GID, MAIL, UID").says("has them: PROXY");
    assert_has(
        &imported(&scratch, line),
        r#"[web]
        command = ["serve"]
        user = "absent"
        env = { ZONE = "eu", MAIL = "" }
        secrets = { API_KEY = "API_KEY" }"#,
    );
}

#[test]
fn a_file_as_people_save_it_gives_the_same_result_as_a_clean_one() {
    let (compose, env) = (format!("name: a\n{BASE}    user: $WHO\n"), "WHO=app\n");
    let clean = imported(&project_of(&[("compose.yaml", &compose), (".env", env)]), "import");
    let savers: [fn(&str) -> Vec<u8>; 5] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.replace('\n', "  \n\n# note\n").trim_end().into(),
        |text| {
            text.replace("WHO=app", "export WHO = \"app\" # me")
                .replace("name:", "---\nname:")
                .into()
        },
        // Compose takes these, though YAML does not.
        |text| {
            text.replace("[CHOWN]", "[\n    CHOWN,\n    ]")
                .replace("[serve, --slow]", "\"serve\n    --slow\"")
                .into()
        },
    ];
    for save in savers {
        let scratch = project_of(&[]);
        scratch.write("docker-compose.yml", save(&compose));
        scratch.write(".env", save(env));
        assert_eq!(imported(&scratch, "import"), clean);
    }
}
