//! An image that `apply` builds, and the folders that it ships to a container.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use kit::Running;
use kit::docker::{self, Labelled};

use crate::{fleet, run};

const FLEET_FILE: &str = r#"
[service.web]
image = { build = { args = { VERSION = "v1" }, target = "app" } }
entrypoint = ["/start.sh"]
route = "web.test"
init = true
env_file = "web.env"
volumes.data = "/site/uploads"
[service.web.files]
"/start.sh" = "files/start.sh"
"/site" = "files/site"
"/site/conf/app.conf" = "files/app.conf"
"/site/uploads/app.conf" = "files/app.conf"
"/cache" = { from = "files/site", writable = true }

[job.twin]
image = { build = { context = "./", args = { VERSION = "v1" }, target = "app" } }
"#;

#[test]
fn a_build_and_its_folders_are_shipped_and_only_what_has_changed_is_new() {
    if !docker::is_available() {
        return;
    }
    let images = Labelled(docker::unique("build"));
    // The context is the folder that has the fleet file and the running fleet.
    let fleet = fleet().nodes(1).start();
    let Some(with_buildx) = docker::settings_with_buildx(&fleet) else { return };
    fs::copy(kit::workload(), fleet.write("bin/workload", "")).unwrap();
    fs::copy("/bin/busybox", fleet.path("bin/busybox")).unwrap();
    let recipe = format!(
        "FROM scratch AS app\nLABEL test={}\nCOPY bin /bin\nCOPY . /app\nARG VERSION\n\
         ENV VERSION=$VERSION\nUSER 1234\nFROM app\nENV VERSION=wrong\n",
        images.0
    );
    fleet.write("Dockerfile", recipe);
    fleet.write(".dockerignore", "docker\nfiles\n");
    fleet.write("greeting", "hello");
    fleet.write("web.env", "PASSWORD=hunter2\n");
    fleet.write("files/app.conf", "green");
    fleet.write("files/site/.git/HEAD", "private");
    let page = fleet.write("files/site/index.html", "first");
    fs::set_permissions(page, Permissions::from_mode(0o600)).unwrap();
    let script = fleet.write("files/start.sh", "#!/bin/busybox sh\nexec /bin/workload\n");
    fs::set_permissions(script, Permissions::from_mode(0o700)).unwrap();
    fleet.write("fleet.toml", FLEET_FILE);
    let apply = |buildkit: &str| {
        let mut command = fleet.command(&["apply", "--yes"]);
        command.env("DOCKER_CONFIG", &with_buildx).env("DOCKER_BUILDKIT", buildkit);
        Running::start(command).wait().ok()
    };
    let read = |path: &str| fleet.get("web.test", &format!("/read?{path}")).body;
    let can_write =
        |path: &str| run(&fleet, &format!("exec web -- /bin/busybox touch {path}")).code == Some(0);
    let blobs_on_node = || -> BTreeSet<_> {
        let blobs = fs::read_dir(fleet.path("fleet/node-1/blobs")).unwrap().flatten();
        blobs.map(|blob| blob.file_name()).collect()
    };

    assert!(!run(&fleet, "validate").ok().stderr.contains("Building"));
    let first = apply("0").says("Its context is without fleet.toml, web.env");
    assert_eq!(first.stderr.matches("Building").count(), 1);
    assert_eq!(
        [fleet.get("web.test", "/env?PASSWORD").body, read("/app/web.env")],
        ["hunter2", ""]
    );
    assert_eq!(fleet.get("web.test", "/env?VERSION").body, "v1");
    assert_eq!(
        ["/app/greeting", "/site/index.html", "/site/conf/app.conf", "/site/uploads/app.conf"]
            .map(read),
        ["hello", "first", "green", "green"]
    );
    assert_eq!(["/app/fleet.toml", "/app/fleet/client.toml", "/site/.git/HEAD"].map(read), [""; 3]);
    assert_eq!(
        ["/site/new", "/site/uploads/new", "/cache/new", "/cache/index.html"].map(can_write),
        [false, true, true, true]
    );

    // BuildKit has none of the classic builder's cache, so all its times differ.
    fleet.write("fleet.toml", format!("# edited{FLEET_FILE}"));
    apply("1").says("No changes");

    let before = blobs_on_node();
    fleet.write("files/site/index.html", "second");
    apply("0");
    assert_eq!(["/site/index.html", "/cache/index.html"].map(read), ["second"; 2]);
    assert_eq!(blobs_on_node().difference(&before).count(), 1);

    let before = blobs_on_node();
    fleet.write("greeting", "goodbye");
    apply("0");
    assert_eq!(read("/app/greeting"), "goodbye");
    assert_eq!(blobs_on_node().difference(&before).count(), 2, "one layer, and the configuration");
    run(&fleet, "rollback web --yes").ok();
    assert_eq!(read("/app/greeting"), "hello");
}
