//! Volumes that several services share.

use kit::docker::{self, Image};
use kit::{Load, service};

use super::shell;
use crate::{finish, fleet, homes, run};

/// `thumbs` has data of its own too. The worker notes each start and stop among the uploads.
fn file(version: &str) -> String {
    let uploads = "volumes.uploads = { at = \"uploads\", from = \"web\" }";
    let count = shell(
        "trap 'echo stopped >>uploads/log; exit' TERM; echo started >>uploads/log; sleep 600 & wait",
    );
    service("web", version, "route = []\nvolumes.uploads = \"uploads\"")
        + &service("front", version, &format!("replicas = 2\nuses = \"web\"\n{uploads}"))
        + &service("thumbs", version, &format!("volumes.cache = \"cache\"\n{uploads}"))
        + &format!(
            "[service.worker]\ncommand = {count}\nport = false\nhealth.min_uptime = \"200ms\"\n{uploads}\n"
        )
        + &format!("[job.list]\ncommand = [\"cat\", \"uploads/log\"]\n{uploads}\n")
}

#[test]
fn services_that_share_a_volume_stay_on_one_node_and_move_together() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&file("v1")).ok();
    let home = || {
        let mut all = ["web", "front", "thumbs", "worker"].map(|name| homes(&fleet, name)).concat();
        all.dedup();
        assert_eq!(all.len(), 1, "{all:?}");
        all.remove(0)
    };
    assert_eq!(home(), "node-1");
    run(&fleet, "exec thumbs -- touch cache/small uploads/large").ok();
    let loads = [("front.test", "/call?WEB/"), ("front.test", "/"), ("thumbs.test", "/slow?50")];
    let loads = loads.map(|(host, path)| Load::of(&fleet.proxies(), host, &[("POST", path)]));

    fleet.apply(&file("v2")).ok();
    run(&fleet, "scale front 3 --yes").ok();
    run(&fleet, "volume migrate web/1 --to node-2 --yes").ok();
    assert_eq!(home(), "node-2");
    run(&fleet, "node drain node-2 --yes").exits(1).says("--move-volumes");
    run(&fleet, "node drain node-2 --move-volumes --yes").ok();
    assert_ne!(home(), "node-2");
    for load in loads {
        finish(load);
    }
    run(&fleet, "exec thumbs -- ls cache/small").ok();
    assert_eq!(run(&fleet, "exec front -- ls uploads/").ok().stdout, "large\nlog\n");
    run(&fleet, "run list").ok().says("started\nstopped\nstarted\nstopped\nstarted\n");

    run(&fleet, "scale web 2 --yes").exits(1).says("would have several slots");
    run(&fleet, "volume purge web/1/uploads --yes").exits(1).says("shares web/1/uploads");
    let own = file("v2").replace(
        "cache = \"cache\"\nvolumes.uploads = { at = \"uploads\", from = \"web\" }",
        "cache = \"cache\"\nvolumes.uploads = \"uploads\"",
    );
    fleet
        .apply(&own)
        .exits(1)
        .says("thumbs would find thumbs/1/uploads where it has had web/1/uploads");
}

#[test]
fn a_shared_volume_begins_with_what_the_image_has_and_can_be_read_only() {
    if !docker::is_available() {
        return;
    }
    let fill = r#"RUN ["/bin/sh", "-c", "busybox mkdir /static && echo built >/static/site.css && busybox chown -R 33 /static"]"#;
    let (app, plain) = (Image::of_workload("v1", fill), Image::of_workload("v1", ""));
    let fleet = fleet().nodes(2).start();
    let file = format!(
        "[service.app]\nimage.local = {:?}\nuser = \"33\"\nvolumes.static = {{ at = \"/static\", from_image = true }}\n\
         [service.front]\nimage.local = {:?}\nuser = \"101\"\nroute = \"front.test\"\nuses = \"app\"\n\
         volumes.static = {{ at = \"/srv\", from = \"app\", read_only = true }}\n",
        app.name, plain.name
    );
    fleet.apply(&file).ok();
    let served = || fleet.get("front.test", "/read?/srv/site.css").body;
    let write = |name, path| {
        fleet.run(&["exec", name, "--", "/bin/sh", "-c", &format!("echo edited >{path}")])
    };
    assert_eq!(served(), "built\n");
    write("front", "/srv/site.css").exits(1).says("Read-only");
    write("app", "/static/site.css").ok();
    run(&fleet, "restart app --yes").ok();
    assert_eq!(served(), "edited\n");
}
