//! The fleet file reader: what it accepts, what it makes of it, and how it refuses.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shared::base::digest::Digest;
use shared::base::text::Invalid;
use shared::base::units::{Cpu, Period, Size};
use shared::fleet_file::{self, Attachments, FileError, FleetFile, NoAttachments, Vars};
use shared::spec::edge::Certificate;
use shared::spec::secret::FileKind;
use shared::spec::service::{Artifact, Count, Limits, Probe, Role, ServiceSpec};
use shared::spec::traffic::CaBundle;

struct AnyFile;

impl Attachments for AnyFile {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        Ok(Artifact { digest: Digest::of(path), size: Size(1) })
    }

    fn certificate(&mut self, chain: &str, key: Option<&str>) -> Result<Certificate, Invalid> {
        NoAttachments.certificate(chain, key)
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        NoAttachments.ca_bundle(path)
    }

    /// Its content is its name.
    fn file(&mut self, path: &str, _limit: Size) -> Result<Vec<u8>, Invalid> {
        Ok(path.into())
    }
}

fn read(bytes: impl AsRef<[u8]>) -> Result<FleetFile, FileError> {
    let vars = Vars::from([("n".into(), "3".into()), ("tricky".into(), "${PORT}$".into())]);
    fleet_file::read("fleet.toml", bytes.as_ref(), &vars, &mut AnyFile)
}

fn web(lines: &str) -> String {
    format!("[service.web]\ncommand = [\"server\"]\n{lines}\n")
}

fn spec(lines: &str) -> ServiceSpec {
    ServiceSpec::clone(&read(web(lines)).unwrap().services[0])
}

#[test]
fn only_the_command_is_required() {
    let spec = spec("");
    assert_eq!(
        (spec.count, spec.drain, spec.run.stop_grace),
        (Count::Fixed(1), Period::seconds(30), Period::seconds(10))
    );
    assert_eq!(
        (spec.update.surge, spec.update.unavailable, spec.update.deadline),
        (1, 0, Period::seconds(300))
    );
    assert_eq!(
        (&spec.run.health.probe, spec.run.health.min_uptime),
        (&Probe::Implicit, Period::ZERO)
    );
    assert_eq!(read("").unwrap().project.as_str(), "default");

    let worker = self::spec("port = false");
    assert_eq!(
        (worker.run.role, worker.run.health.min_uptime),
        (Role::Worker, Period::seconds(10))
    );
}

#[test]
fn every_way_of_saving_gives_the_same_file() {
    let text = web("env.TEXT = \"\"\"\ngrüß\n世界\"\"\"");
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
    };
    let saved: [Vec<u8>; 7] = [
        format!("\u{feff}\u{feff}{text}").into(),
        format!("\u{feff}{text}").into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        text.trim_end().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for bytes in saved {
        assert_eq!(read(bytes), read(&text));
    }
    assert_eq!(read(&text).unwrap().services[0].run.env["TEXT"].to_string(), "grüß\n世界");
    assert_eq!(
        read(b"# \xef\xbf\xbd\n# caf\xe9").unwrap_err().to_string(),
        "fleet.toml:2: this is not UTF-8 text; save it as UTF-8"
    );
}

#[test]
fn amounts_read_as_people_mean_them() {
    for text in ["512M", "512m", "512 MiB", "512MB", "512Mi", "0.5G", " 524288 KiB "] {
        assert_eq!(
            spec(&format!("memory = {text:?}")).run.reserve.memory,
            Size(512 << 20),
            "{text}"
        );
    }
    for text in ["90s", "1m30s", "1m 30s", "1.5m", "90 seconds", "90000ms", "PT1M30S"] {
        assert_eq!(spec(&format!("drain = {text:?}")).drain, Period::seconds(90), "{text}");
    }
    for text in ["0.25", "\"0.25\"", "\"250m\""] {
        assert_eq!(spec(&format!("cpu = {text}")).run.reserve.cpu, Cpu(250), "{text}");
    }
    assert_eq!(spec("replicas = \"${var.n}\"").count, Count::Fixed(3));
    assert_eq!(spec("replicas = \"global\"").count, Count::Global);
    assert_eq!("30d".parse(), Ok(Period::seconds(30 * 86_400)));
}

#[test]
fn env_values_keep_their_text() {
    for (written, meant) in [
        ("10", "10"),
        ("1_000", "1000"),
        ("1.10", "1.10"),
        ("0o644", "0o644"),
        ("true", "true"),
        ("2026-01-02", "2026-01-02"),
        ("\"$HOME $1 $$ $\"", "$HOME $1 $$ $"),
        ("\"$${PORT}\"", "${PORT}"),
        ("\"${HOST}:${PORT}\"", "<HOST>:<PORT>"),
        ("\"${var.tricky}${PORT}\"", "${PORT}$<PORT>"),
        ("\"${OTHER}!\"", "<TIDEWALL_SLOT>3!"),
    ] {
        let spec =
            spec(&format!("env.VALUE = {written}\nenv.OTHER = \"${{TIDEWALL_SLOT}}${{var.n}}\""));
        assert_eq!(spec.run.env["VALUE"].fill(|variable| format!("<{}>", variable.name())), meant);
    }
}

#[test]
fn routes_are_normalised() {
    for (written, claim) in [
        ("\"Shop.Example.COM.\"", "shop.example.com"),
        ("\"a.test/api/\"", "a.test/api"),
        ("\"*.a.test/\"", "*.a.test"),
        ("\"bücher.test/größe x\"", "xn--bcher-kva.test/gr%C3%B6%C3%9Fe%20x"),
        ("{ host = \"a.test\", path = \"/v1\" }", "a.test/v1"),
    ] {
        assert_eq!(spec(&format!("route = {written}")).routes[0].claim(), claim);
    }
}

#[test]
fn refusals_name_the_place_and_the_cause() {
    for (lines, expected) in [
        ("helth = \"/\"", "3:1: service.web.helth: unknown key; the nearest valid key is `health`"),
        (
            "update = { serge = 1 }",
            "3:12: service.web.update.serge: unknown key; the nearest valid key is `surge`",
        ),
        ("depends_on = []", "unknown key; write `uses`"),
        ("restart = \"always\"", "unknown key; a replica that exits is always started again"),
        ("uses = [\"web\"]", "3:8: service.web.uses: a service cannot use itself"),
        (
            "[job.nightly]\ncommand = [\"x\"]\ntimezone = \"UTC\"",
            "5:12: job.nightly.timezone: this needs a `schedule`",
        ),
        (
            "replicas = -1",
            "3:12: service.web.replicas: expected a whole number from 0 to 10000, found \"-1\"",
        ),
        ("replicas = 1.5", "expected a whole number"),
        (
            "stop_signal = 'KILL'",
            "3:15: service.web.stop_signal: \"KILL\" is not one of SIGTERM, SIGINT",
        ),
        ("protocol = 'h2'", "\"h2\" is not one of http, http2, grpc, tcp"),
        ("protocol = 'grpc'\nport = false", "speaks no HTTP/2"),
        ("protocol = 'grpc'\nroute = { tcp = 50051 }", "does not go with its routes"),
        ("sticky = true\nroute = { tcp = 5432 }", "a cookie needs an HTTP"),
        ("health.restart_after = true", "give a time such as"),
        ("snippet = ' force-persist if TRUE # why'", "remove the line"),
        ("[proxy]\nproxy_protocol = true", "it needs `trusted_proxies`"),
        ("[proxy]\nredirect_port = 0", "use 1 to 65535"),
        ("drain = 30", "3:9: service.web.drain: \"30\" is not a duration"),
        ("drain = \"-1s\"", "is not a duration"),
        ("drain = \"2d\"", "2d is out of range: use 0s to 1d"),
        ("memory = 512", "\"512\" is not a size"),
        ("memory = \"1,5G\"", "is not a size"),
        ("cpu = nan", "is not a CPU amount"),
        (
            "env = { A = [1] }",
            "service.web.env.A: expected a string, number or boolean, found a list",
        ),
        ("env = { PORT = 1 }", "PORT is set by Tidewall"),
        ("env = { A = \"${PROT}\" }", "the nearest is \"${PORT}\""),
        ("env = { A = \"${B}\", B = \"${A}\" }", "is defined in terms of itself"),
        ("env = { A = \"${var.tag}\" }", "pass --var tag=VALUE"),
        ("env = { A = \"${PORT\" }", "is never closed"),
        ("env = { A = \"\\u0000\" }", "NUL"),
        ("route = \"${HOST}\"", "only ${var.NAME} works"),
        ("route = \"https://a.test\"", "write \"a.test\""),
        ("route = \"a.test:8080\"", "leave out the port"),
        ("route = \"a.*.test\"", "whole first label"),
        ("route = \"a.test/x;shutdown\"", "';' is not allowed"),
        ("route = \"a.test/x\\nb\"", "'\\n' is not allowed"),
        ("route = [\"a.test\", \"A.test/\"]", "a.test is listed twice"),
        ("route = \"a.test\"\nport = false", "cannot have a route"),
        ("route = { host = \"a.test\", redirect = true }", "this needs `tls = true`"),
        ("route = { tcp = 5432, host = \"a.test\" }", "has no other key"),
        ("route = [\"a.test\", { tcp = 5432 }]", "not both"),
        ("balance = \"static-rr\"", "is not one of auto, roundrobin, leastconn"),
        ("weight = 0", "no server would get a request"),
        ("weight = 257", "from 0 to 256"),
        ("backend_tls = {}", "give either a `ca` file"),
        ("external = \"db.lan:80\"", "names are not resolved"),
        ("external = \"10.0.0.1:80\"", "it needs a `route`"),
        (
            "[service.old]\nexternal = \"10.0.0.1:80\"\nreplicas = 2",
            "5:12: service.old.replicas: this needs a `command`",
        ),
        ("[proxy]\ntrusted_proxies = [\"10.0.0.0/33\"]", "is not an IP address or a network"),
        ("[proxy]\nhttps = 80", "another port"),
        ("[proxy]\nready_path = \"/\"", "cannot be \"/\""),
        ("[proxy.maps]\nroutes = { entries = {} }", "the name routes.map is taken"),
        ("[proxy.maps]\nm = \"a 1\\n# note\\na 2\"", "line 3 repeats the key \"a\" of line 1"),
        ("[proxy.maps]\nm = { entries = { a.test = 1 } }", "put quotes around a key with dots"),
        ("health = \"healthz\"", "must start with \"/\""),
        ("health = { path = \"/\", command = [\"true\"] }", "not both"),
        (
            "health = { path = \"/\", status = 99 }",
            "3:33: service.web.health.status: use a status from 100 to 599",
        ),
        ("update = { surge = 0 }", "no replica could ever be replaced"),
        ("command = [\"again\"]", "3:1: not valid TOML: duplicate key"),
        ("route = “a.test”", "typographic quotes"),
        (
            "[service.Web]\ncommand = [\"x\"]",
            "3:10: service.Web: \"Web\" is not a valid service name",
        ),
        ("env.URL = \"${DB_HOST}\"", "`uses` gives it the address of a service"),
        ("[service.api]", "3:10: service.api: `command` is missing"),
        ("[service.api]\ncommand = [\"./api\"]", "empty without an `artifact`"),
    ] {
        let error = read(web(lines)).expect_err(lines).to_string();
        assert!(error.contains(expected), "{lines}: {error}");
    }
}

#[test]
fn placement_and_limits_are_read() {
    let plain = spec("");
    assert_eq!((plain.placement, plain.run.limits), Default::default());

    let placement =
        spec("placement = { labels = { disk = \"ssd\", rack = 7 }, nodes = [\"b\", \"a\"], spread = \"zone\" }")
            .placement;
    assert_eq!(placement.constraints(), "has disk=ssd and rack=7 and is a or b");
    assert_eq!(placement.spread.unwrap().as_str(), "zone");
    assert_eq!(spec("placement.nodes = \"n-${var.n}\"").placement.constraints(), "is n-3");

    assert_eq!(
        spec("memory = \"1G\"\nlimits = { cpu = \"10m\", memory = \"1024M\", pids = 2 }")
            .run
            .limits,
        Limits { cpu: Some(Cpu(10)), memory: Some(Size(1 << 30)), pids: Some(2) }
    );
}

#[test]
fn a_volume_makes_a_service_persistent_and_its_paths_are_normalised() {
    for (lines, persistent) in [
        ("", false),
        ("volumes = {}", false),
        ("persistent = true", true),
        ("volumes.data = \"data\"", true),
    ] {
        assert_eq!(spec(lines).run.persistent, persistent, "{lines}");
    }
    let spec = spec(
        "volumes = { a = \"./var//db/\", b = { at = \"var/db2\", host_path = \"/srv/./größe/\" } }",
    );
    let mounts = spec.run.volumes.values();
    let paths =
        mounts.map(|mount| (mount.at.as_str(), mount.host_path.as_ref().map(|path| path.as_str())));
    assert_eq!(paths.collect::<Vec<_>>(), [("var/db", None), ("var/db2", Some("/srv/größe"))]);
}

#[test]
fn refusals_of_placement_limits_and_volumes_name_the_key_and_the_cause() {
    let many = |count, line: fn(usize) -> String| (0..count).map(line).collect::<String>();
    let labels = many(65, |n| format!("placement.labels.l{n} = \"x\"\n"));
    let volumes = many(33, |n| format!("volumes.v{n} = \"v{n}\"\n"));
    let nodes = format!("placement.nodes = [{}]", many(1001, |n| format!("\"n{n}\",")));
    for (lines, expected) in [
        ("placement.label = {}", "placement.label: unknown key; the nearest valid key is `labels`"),
        ("placement.nodes = []", "placement.nodes: an empty list would permit no node"),
        ("placement.nodes = [\"a\", \"a\"]", "listed twice"),
        ("placement.spread = [\"zone\"]", "placement.spread: expected"),
        ("placement.labels.zone = \"a b\"", "placement.labels.zone: \"a b\""),
        (&labels, "placement.labels: the limit is 64"),
        (&nodes, "placement.nodes: the limit is 1000"),
        ("limits.mem = \"1G\"", "limits.mem: unknown key"),
        ("limits.memory = 512", "limits.memory: \"512\" is not a size"),
        ("limits.memory = \"1M\"", "3:17: service.web.limits.memory: the least is 4MiB"),
        ("memory = \"2G\"\nlimits.memory = \"1G\"", "below the 2GiB that `memory` reserves"),
        ("limits.cpu = 0", "limits.cpu: the least is 0.01"),
        ("cpu = 2\nlimits.cpu = 1", "below the 2 that `cpu` reserves"),
        ("limits.pids = 1", "limits.pids: use 2 to 4194304"),
        ("limits.pids = 4194305", "limits.pids: expected a whole number"),
        ("volumes.data = \"/var/lib/db\"", "host_path = \"/var/lib/db\""),
        ("volumes.data = \"a/../../b\"", "holds \"..\""),
        ("volumes.data = \"./\"", "names no folder of its own"),
        ("volumes.data = \"a\\nb\"", "control character"),
        ("volumes.\"a/b\" = \"data\"", "is not a valid volume name"),
        ("volumes = { a = \"db\", b = \"db/log\" }", "b is at or within the path of a"),
        ("volumes.data = { host_path = \"/srv\" }", "`at` is missing"),
        ("volumes.data = { at = \"a\", host_path = \"srv\" }", "is not an absolute path"),
        ("volumes.data = { at = \"a\", host_path = \"/\" }", "names no folder of its own"),
        (
            "volumes.data = { at = \"a\", host_path = \"/srv\" }\nreplicas = 2",
            "share their `host_path`",
        ),
        ("volumes.data = \"data\"\npersistent = false", "is always persistent"),
        (&volumes, "volumes: the limit is 32"),
    ] {
        let error = read(web(lines)).expect_err(lines).to_string();
        assert!(error.contains(expected), "{lines}: {error}");
    }
}

#[test]
fn standbys_and_backups_are_read_in_each_form_or_refused_with_the_cause() {
    let with_volume = |lines: &str| format!("volumes.data = 'data'\n{lines}");
    let copies = |lines: &str| spec(&with_volume(lines)).copies;
    let counts = ["", "standby = false", "standby = 0", "standby = true", "standby.count = 2"]
        .map(|it| copies(it).standby.map(|rule| rule.count));
    assert_eq!(counts, [None, None, None, Some(1), Some(2)]);
    assert!(copies("").backup.is_some() && copies("backup = false").backup.is_none());
    assert_eq!(copies("backup.command = ['dump', '${PORT}']").backup.unwrap().command.len(), 2);

    let table = |lines: &str| format!("[backup]\npassword = 'p'\n{lines}");
    let refusals = [
        (web("standby = 1"), "service.web.standby: the service has no volume"),
        (web(&with_volume("standby = 9")), "service.web.standby"),
        (web(&with_volume("max_freeze = '2m'")), "service.web.max_freeze"),
        (web(&with_volume("backup.command = []")), "backup.command: it must name a program"),
        (table("repository = 'relative'"), "fleet.toml:3:14: backup.repository"),
        (table("repository = 'rest:https://a:b@host/'"), "backup.repository"),
        (table("repository = '/mnt'\nkeep = { last = 0 }"), "backup.keep"),
    ];
    for (file, words) in refusals {
        let message = read(&file).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn maps_are_cleaned_and_snippets_are_not() {
    let file = read("[proxy]\nmaps.m = \"\\uFEFF# note\\r\\n\\r\\n b\\t two  words \\r\\na 1\"\nsnippets.global = '\t a  \\ #b '").unwrap();
    let proxy = file.proxy.unwrap();
    assert_eq!(proxy.maps[0].text.as_str(), "b two  words\na 1\n");
    assert_eq!(proxy.snippets.global.as_ref().unwrap().as_str(), "\t a  \\ #b ");
}

#[test]
fn variables_cannot_blow_a_file_up() {
    let doubling: String = (1..15)
        .map(|n| format!("env.V{n} = \"{}\"\n", format!("${{V{}}}", n - 1).repeat(9)))
        .collect();
    for seed in ["", "x"] {
        assert!(
            read(web(&format!("env.V0 = {seed:?}\n{doubling}")))
                .unwrap_err()
                .message
                .contains("more than 1000")
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// What is accepted must also survive the trip to the coordinator and its store.
    #[test]
    fn any_value_gives_an_error_or_a_file_that_round_trips(
        key in prop::sample::select(&["route", "health", "drain", "memory", "cpu", "replicas", "env.A", "artifact",
            "volumes.data", "limits.cpu", "limits.memory", "placement.spread", "placement.labels.a"][..]),
        value in "[ -~ü世\\n]{0,12}|[0-9.]{1,22}[a-zA-Z ]{0,4}|/?[a-z*.]{1,6}(/[ -~]{0,5})?|(\\$\\{?[A-Za-z.]{0,4}\\}?){1,3}",
        quoted in any::<bool>(),
    ) {
        let value = if quoted { format!("{value:?}") } else { value };
        if let Ok(file) = read(web(&format!("{key} = {value}"))) {
            prop_assert_eq!(serde_json::from_value::<FleetFile>(serde_json::json!(file)).unwrap(), file);
        }
    }
}

#[test]
fn the_example_of_any_wildcard_is_a_host() {
    let wildcard = |length: usize| format!("*.{}b", &"ab.".repeat(90)[..length - 1]);
    let longest: shared::spec::route::Host = wildcard(240).parse().unwrap();
    assert_eq!(longest.example().as_str().parse(), Ok(longest.example()));
    assert!(wildcard(241).parse::<shared::spec::route::Host>().is_err());
}

#[test]
fn a_key_or_a_variable_is_suggested_only_when_it_is_near() {
    for (lines, near) in [
        ("comand = 1", Some("`command`")),
        ("Replicas = 1", Some("`replicas`")),
        ("limits.mem = 1", Some("`memory`")),
        ("stop_grace_period = 1", Some("`stop_grace`")),
        ("env.A = '${PROT}'", Some("${PORT}")),
        ("affinity = 1", None),
        ("labels = 1", None),
        ("update.sticky = 1", None),
        ("x = 1", None),
        ("env.A = '${DATABASE_URL}'", None),
        ("env.A = '${HOME}'", None),
    ] {
        let error = read(web(lines)).expect_err(lines).to_string();
        let hint = error.split_once("nearest").map(|(_, hint)| hint);
        assert_eq!(hint.is_some(), near.is_some(), "{error}");
        assert!(hint.unwrap_or_default().contains(near.unwrap_or_default()), "{error}");
    }
}

#[test]
fn each_of_composes_forms_of_a_container_option_means_the_same() {
    let run = |lines: &str| spec(&format!("image = 'web:1'\n{lines}")).run;
    for (one, other) in [
        ("shm_size = 1048576", "shm_size = '1mb'"),
        ("ulimits.nproc = -1", "ulimits.nproc = { soft = -1, hard = '-1' }"),
        ("tmpfs = '/run/'", "tmpfs = ['/run']"),
        ("sysctls = ['net.core.somaxconn=9']", "sysctls.'net.core.somaxconn' = 9"),
        ("cap_add = 'cap_net_admin'", "cap_add = ['NET_ADMIN']"),
        ("extra_hosts = ['a:::1', 'a=10.0.0.1']", "extra_hosts.a = ['[::1]', '10.0.0.1']"),
        ("security_opt = 'no-new-privileges'", "security_opt = ['no-new-privileges:true']"),
        ("gpus = 'all'", "gpus = [{ count = -1 }]"),
        ("mounts.'/a' = '/'", "mounts.'/a/' = { host_path = '/' }"),
    ] {
        assert_eq!(run(one), run(other));
        assert!(run(one) != run("") && !run(one).persistent, "{one}");
        let stored = serde_json::to_string(&run(one)).unwrap();
        assert_eq!(run(one), serde_json::from_str(&stored).unwrap());
    }
    assert_eq!(run("network_mode = 'bridge'\nprivileged = false\nhealth.image = false"), run(""));
}

#[test]
fn refusals_of_container_options_and_mounts_name_the_key_and_the_cause() {
    let many = format!("dns = [{}]", "'10.0.0.1',".repeat(65));
    let in_container = [
        ("working_dir = 'app'", "working_dir: \"app\" is not an absolute path"),
        ("hostname = 'a b'", "is not a host name"),
        ("shm_size = 0", "shm_size: it must be more than 0"),
        ("ulimits.files = 1", "\"files\" is not one of core"),
        ("ulimits.nofile = { soft = -1, hard = 9 }", "nofile has `soft` above `hard`"),
        ("ulimits.nofile = -2", "or -1 for no limit"),
        ("tmpfs = '/run:rw,bind'", "\"bind\" is not an option"),
        ("tmpfs = ['/run', '/run/:ro']", "is listed twice"),
        ("tmpfs = '/a'\nvolumes.a = '/a'", "tmpfs: /a is a volume or a file too"),
        ("sysctls = 'vm.max_map_count=9'", "set it on the host"),
        ("sysctls.net.core.somaxconn = 9", "in quotes"),
        ("sysctls = 'net.core.somaxconn=9'\nnetwork_mode = 'host'", "is the host's own"),
        ("cap_add = 'NET_ADMN'", "did you mean NET_ADMIN?"),
        ("devices = '/dev/a:/dev/b:x'", "is not a device"),
        ("gpus = 0", "ask for 1 to 64"),
        ("gpus = { count = 1, device_ids = 0 }", "not both"),
        ("security_opt = 'seccomp:chrome.json'", "a profile is not shipped"),
        ("extra_hosts = 'db=db.lan'", "is not an IP address"),
        (&many, "dns: the limit is 64"),
        ("network_mode = 'service:vpn'", "is not \"host\" or \"bridge\""),
        ("mounts.data = '/srv'", "must be an absolute path within the container"),
        ("mounts.'/a' = '/srv'\nvolumes.a = '/a'", "mounts: /a overlaps"),
        ("health = { image = true, path = '/' }", "the image says how it is checked"),
    ];
    let in_process = [
        ("privileged = true", "privileged: this needs an `image`"),
        ("health.image = true", "health.image: this needs an `image`"),
        ("mounts.a = { host_path = '/srv', read_only = true }", "`read_only` needs an `image`"),
        ("mounts = { a = '/srv', 'a/b' = '/srv' }", "overlaps"),
    ];
    for (image, cases) in [("image = 'web:1'", &in_container[..]), ("", &in_process)] {
        for (lines, expected) in cases {
            let error = read(web(&format!("{image}\n{lines}"))).expect_err(lines).to_string();
            assert!(error.contains(expected), "{lines}: {error}");
        }
    }
}

/// Each file is made up from its name.
struct Shipping;

impl Attachments for Shipping {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        Ok(Artifact { digest: Digest::of(path), size: Size(1) })
    }

    fn certificate(&mut self, chain: &str, key: Option<&str>) -> Result<Certificate, Invalid> {
        fleet_file::NoAttachments.certificate(chain, key)
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        fleet_file::NoAttachments.ca_bundle(path)
    }

    fn file(&mut self, path: &str, _limit: Size) -> Result<Vec<u8>, Invalid> {
        Ok(if path == "binary" { vec![0xff] } else { vec![b'a'; 100 << 10] })
    }

    fn needs_shipping(&mut self, path: &str) -> bool {
        path == "folder"
    }

    fn ship(&mut self, path: &str) -> Result<(Artifact, FileKind), Invalid> {
        Ok((self.artifact(path)?, if path == "folder" { FileKind::Folder } else { FileKind::File }))
    }
}

fn read_shipping(keys: &str) -> Result<fleet_file::FleetFile, String> {
    let text = format!("[service.web]\n{keys}");
    fleet_file::read("", text.as_bytes(), &Default::default(), &mut Shipping)
        .map_err(|it| it.message)
}

#[test]
fn a_containers_files_are_shipped_unless_they_are_text_that_fits() {
    let file = read_shipping(
        "image = 'web'\n[service.web.files]\n'/a' = 'text'\n'/b' = { from = 'text' }\n'/c' = 'text'\n\
         '/d' = 'binary'\n'/e' = 'folder'\n'/e/f' = { from = 'text', writable = true }",
    );
    let run = file.unwrap().services.remove(0).run.clone();
    let writable: Vec<_> = run.files.values().map(|it| Some(it.shipped()?.writable)).collect();
    assert_eq!(writable, [None, None, Some(false), Some(false), Some(false), Some(true)]);
}

#[test]
fn builds_and_files_that_cannot_work_are_refused() {
    for (keys, complaint) in [
        ("image = { build = '.', local = 'web' }", "give one of"),
        ("image.build = 'https://example.com/web.git'", "only files on this machine"),
        ("image.build.args.'A=B' = 1", "not the name of an ARG"),
        ("image.build.platform = 'windows/amd64'", "a platform such as"),
        ("image = 'web'\nfiles.'/a' = { secret = 'key', writable = true }", "give `secret`, or"),
        ("image = 'web'\nfiles = { '/a' = 'binary', '/a/b' = 'text' }", "overlaps"),
        ("image = 'web'\nfiles.'/a' = 'text'\nvolumes.data = '/a/b'", "overlaps"),
        ("image = 'web'\nfiles.'/a' = 'folder'\nvolumes.data = '/a'", "overlaps"),
        ("command = ['web']\nfiles.'a/b' = 'text'\nvolumes.data = 'a'", "overlaps"),
        ("command = ['web']\nfiles.a = 'binary'", "put it in the artifact"),
        ("command = ['web']\nfiles.a = { from = 'text', writable = true }", "needs an `image`"),
    ] {
        let message = read_shipping(keys).unwrap_err();
        assert!(message.contains(complaint), "{keys}: {message}");
    }
}
