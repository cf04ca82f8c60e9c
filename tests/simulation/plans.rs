//! Plans of every mode, compared with those in `tests/recorded/plans`.

use std::sync::Arc;

use expect_test::expect_file;
use kit::model::{Model, apply, drain, names, resources};
use shared::api::plan::{Intent, Plan};
use shared::base::digest::Digest;
use shared::base::ids::Slot;
use shared::base::text::Invalid;
use shared::base::units::{Period, Size, Timestamp};
use shared::fleet_file::{self, Attachments, ImageFile, ShippedImage};
use shared::spec::edge::{Certificate, KeyKind};
use shared::spec::image::Image;
use shared::spec::secret::Opaque;
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;
use shared::wire::node::Feature;
use shared::wire::node::NodeRole::{Edge, Worker};

use crate::groups::{self, MINUTE, reboot, recycle, scale, serving};
use crate::stacks::service;
use crate::world::World;
use crate::{parties, standbys};

fn record(name: &str, plan: &Plan) {
    assert_eq!(plan.executable, !name.starts_with("blocked"), "{name}: {:?}", plan.blockers);
    expect_file![format!("../recorded/plans/{name}.json")]
        .assert_eq(&format!("{:#}\n", plan.to_json()));
}

fn named<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn sealed<T>(_version: T) -> Opaque {
    Opaque([1, 2, 3].into())
}

impl World {
    fn record(&self, name: &str, intent: Intent) {
        record(name, &self.engine.preview(intent, self.clock()).expect(name));
    }

    fn record_and_complete(&mut self, name: &str, intent: Intent) {
        self.record(name, intent.clone());
        self.complete(intent);
        self.settle();
    }

    pub fn stage_secret(&mut self, name: &str) -> Intent {
        let name = named(name);
        let version = self.engine.stage_secret(&name, sealed, self.clock()).unwrap();
        self.round(false);
        Intent::SetSecret { name, version, project: None }
    }
}

fn web(version: u32, more: &str) -> String {
    format!(
        "[service.web]\ncommand = [\"works\", {version}]\nreplicas = 3\ncpu = 0.5\nroute = \"web.test\"\n\
         drain = \"1d\"\n{more}\n"
    )
}

fn shop() -> Intent {
    let db = "[service.db]\ncommand = [\"works\"]\nvolumes.data = \"data\"\ndrain = \"1d\"";
    apply(&(web(1, "uses = [\"db\"]") + db))
}

/// Its edges have one HAProxy each of the old and the new, whose forecasts differ.
fn with_a_shop() -> World {
    let mut world = World::calm(2);
    world.complete(shop());
    world.settle();
    world
}

fn home_of_db(world: &World) -> String {
    world.engine.status().volumes[0].node.to_string()
}

#[test]
fn changes_to_services_are_planned_as_recorded() {
    let mut world = World::calm(2);
    world.record_and_complete("apply", shop());
    world.record("apply-nothing", shop());
    world.record("scale", scale(5));
    world.record("scale-down", scale(1));
    world.record("scale-many", apply("[service.many]\ncommand = [\"works\"]\nreplicas = 30"));
    world.record("restart", Intent::Restart { service: named("web") });
    world.record("remove", Intent::Remove { service: named("web") });
    world.record("blocked-in-use", Intent::Remove { service: named("db") });
    world.record("blocked-no-room", scale(26));
    let rival = "[service.rival]\ncommand = [\"works\"]\nroute = \"web.test\"";
    world.record("blocked-route-taken", apply(rival));
    world.record("blocked-unknown-names", apply(&web(2, "secrets = [\"KEY\"]\nuses = [\"none\"]")));
    world.record("blocked-namesakes-route", apply(&format!("project = \"other\"\n{}", web(2, ""))));
    world.record_and_complete("apply-update", apply(&web(2, "")));
    world.record("rollback", Intent::Rollback { service: named("web"), to: None });
    world.begin(apply(&web(3, "")));
    world.record("blocked-in-progress", scale(4));
}

#[test]
fn changes_to_secrets_are_planned_as_recorded() {
    let mut world = World::calm(2);
    let first = world.stage_secret("key");
    world.record_and_complete("set-secret-new", first);
    world.record("remove-secret", Intent::RemoveSecret { project: None, name: named("key") });
    world.complete(apply(&web(1, "secrets.KEY = \"key\"")));
    world.settle();
    let second = world.stage_secret("key");
    world.record_and_complete("set-secret", second);
    world.record("rollback-secret", Intent::RollbackSecret { project: None, name: named("key") });
    world.record(
        "blocked-secret-in-use",
        Intent::RemoveSecret { project: None, name: named("key") },
    );
}

#[test]
fn changes_to_proxies_are_planned_as_recorded() {
    let mut world = with_a_shop();
    world.record_and_complete("drain-proxy", Intent::DrainProxy { proxy: named("host-4") });
    world.record("blocked-last-proxy", Intent::DrainProxy { proxy: named("host-5") });
    world.record("return-proxy", Intent::ReturnProxy { proxy: named("host-4") });
}

#[test]
fn upgrades_are_planned_as_recorded() {
    let mut world = World::empty(2);
    world.go_back_to_the_release();
    world.join("worker", "default", &[Worker]);
    world.join("edge", "default", &[Edge]);
    world.settle();
    world.complete(apply(&web(1, "")));
    world.record("blocked-old-agent", Intent::UpgradeProxies);
    world.upgrade_agents_within(1);
    world.pass(MINUTE);
    world.record("upgrade-proxies", Intent::UpgradeProxies);
    world.record("enable-firewall", Intent::EnableFirewall);
    world.record("blocked-mesh-upgrade-due", crate::mesh::ENABLE);
    world.complete(Intent::UpgradeProxies);
    world.record("enable-mesh", crate::mesh::ENABLE);
}

#[test]
fn a_new_ca_is_planned_as_recorded() {
    let rotate = Intent::RotateCa { awaits_approver: true };
    let mut world = World::calm(2);
    world.set_cut_off(*world.hosts.keys().next().unwrap(), true);
    world.pass(MINUTE);
    world.record("rotate-ca", rotate.clone());

    let mut world = World::empty(2);
    world.go_back_to_the_release();
    world.join("worker", "default", &[Worker]);
    world.settle();
    world.record("blocked-rotation", rotate);
}

#[test]
fn an_upgrade_is_planned_as_recorded() {
    let world = World::installed(2);
    world.record("upgrade", crate::packages::upgrade("2"));
    world.record("blocked-older-package", crate::packages::upgrade("0.9"));
}

#[test]
fn changes_to_nodes_are_planned_as_recorded() {
    let mut world = with_a_shop();
    let home = home_of_db(&world);
    let other = if home == "host-3" { "host-2" } else { "host-3" };
    let labels = [(named("zone"), Some(named("a"))), (named("disk"), None)].into();
    world.record("label", Intent::Label { nodes: names("host-1 host-2"), labels });
    world.record("cordon", Intent::Cordon { nodes: names(&home) });
    world.record("evacuate", Intent::Evacuate { node: named(&home) });
    world.record("blocked-drain", drain(&home));
    let (nodes, destinations) = (names(&home), Vec::new());
    world.record(
        "drain-persistent",
        Intent::Drain { nodes, stop_persistent: true, move_volumes: false, destinations },
    );
    let removal = Intent::RemoveNodes { nodes: names(other), force: false };
    world.record("blocked-node-in-use", removal.clone());
    world.record_and_complete("drain", drain(other));
    world.record("remove-nodes", removal);
    world.record_and_complete("uncordon", Intent::Uncordon { nodes: names(other) });
    world.record("rebalance", Intent::Rebalance { max_moves: None });
}

#[test]
fn changes_to_volumes_are_planned_as_recorded() {
    let mut world = with_a_shop();
    let other = if home_of_db(&world) == "host-3" { "host-2" } else { "host-3" };
    let purge = Intent::PurgeVolumes { volumes: vec!["db".into()] };
    let attach = |volume| Intent::AttachVolume {
        volume: named(volume),
        to: named(other),
        from: named("/saved"),
    };
    let (from, to) = (named("db/1/data"), named("db/1/files"));
    world.record(
        "migrate",
        Intent::Migrate { service: named("db"), slot: Slot(1), to: named(other) },
    );
    world.record("rename-volume", Intent::RenameVolume { from, to });
    world.record("attach-volume", attach("archive/1/data"));
    world.record("blocked-attach", attach("db/1/data"));
    world.record("blocked-purge", purge.clone());
    let renamed = "[service.db]\ncommand = [\"works\"]\nvolumes.files = \"data\"";
    world.record("blocked-data-left-behind", apply(renamed));
    world.complete(Intent::Remove { service: named("web") });
    world.complete(Intent::Remove { service: named("db") });
    world.settle();
    world.record("purge-volumes", purge);
}

#[test]
fn going_back_is_planned_as_recorded() {
    let mut world = standbys::with_copies(2);
    world.record("restore", standbys::restore(&world, None));
    world.record("drain-to-standby", drain(&home_of_db(&world)));
    world.lose_the_owner(10 * MINUTE);
    world.record("blocked-promote", standbys::promote(false));
    world.record("promote", standbys::promote(true));
}

#[test]
fn changes_to_stacks_are_planned_as_recorded() {
    let mut world = parties::with_a_party(2);
    world.record("migrate-party", parties::migrate("app", "host-3"));
    let ring = "cluster = true\nreplicas = 3\nvolumes.data = \"data\"\naliases = [\"store\"]\n\
                ports = { client = 2379, peer = 2380 }";
    let app = "uses = [\"ring\"]\nports = { http = 80, admin = 9090 }\n\
               route = [\"app.shop.test\", { host = \"app-admin.shop.test\", port = \"admin\" }]";
    let file =
        format!("project = \"shop\"\n{}{}", service("ring", 1, ring), service("app", 1, app));
    world.record_and_complete("apply-network", apply(&file));
    world.record("remove-project", Intent::RemoveProject { project: named("shop") });
}

#[test]
fn upkeep_is_planned_as_recorded() {
    let group = "max = 6\nreboot.command = [\"works\"]";
    let mut world = serving(3, group);
    world.record("apply-growing", groups::file(group, 4, 3.0));
    world.record("recycle", recycle("vm-1 vm-2"));
    world.record("reboot", reboot("vm-1 edge-1"));
    world.record_and_complete("protect", Intent::Protect { nodes: names("vm-1") });
    world.record("blocked-recycle", recycle("vm-1 edge-1"));
    world.record("unprotect", Intent::Unprotect { nodes: names("vm-1") });
}

/// Each file is made up from its name.
struct MadeUp;

impl Attachments for MadeUp {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        Ok(Artifact { digest: Digest::of(path), size: Size(2000) })
    }

    fn certificate(&mut self, chain: &str, _key: Option<&str>) -> Result<Certificate, Invalid> {
        Ok(Certificate {
            pem: self.artifact(chain)?,
            names: [named(chain)].into(),
            key: KeyKind::Rsa,
            expires_at: Timestamp::default() + Period::seconds(90 * 86_400),
        })
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        format!("-----BEGIN CERTIFICATE-----\n{path}\n-----END CERTIFICATE-----\n").parse()
    }

    fn file(&mut self, path: &str, _limit: Size) -> Result<Vec<u8>, Invalid> {
        let between = if path.ends_with(".env") { '=' } else { ' ' };
        Ok(format!("NAME{between}{path}\n").into())
    }

    fn image(&mut self, image: &ImageFile) -> Result<ShippedImage, Invalid> {
        let name = match image {
            ImageFile::Local(name) => name.as_str(),
            ImageFile::Archive(path) => path,
            ImageFile::Build(build, _) => &build.context,
        };
        let archive = self.artifact(name)?;
        Ok(ShippedImage { id: archive.digest, archive, ..ShippedImage::stand_in() })
    }
}

/// Tags get digests, as they do from a registry before the coordinator plans.
fn apply_pinned(text: &str, prune: bool) -> Intent {
    let mut file =
        fleet_file::read("shop", text.as_bytes(), &Default::default(), &mut MadeUp).unwrap();
    for spec in &mut file.services {
        let container = Arc::make_mut(&mut Arc::make_mut(spec).run).container.as_mut();
        if let Some(Image::Registry { name, digest, .. }) = container.map(|it| &mut it.image) {
            *digest = Some(Digest::of(name.as_str()));
        }
    }
    Intent::Apply { file, prune, start_empty: false }
}

/// On the planner's records alone, since the world runs no containers.
#[test]
fn a_deploy_that_edits_most_keys_is_planned_as_recorded() {
    let before = include_str!("../recorded/fleets/before.toml");
    let after = include_str!("../recorded/fleets/after.toml");
    let mut model = Model::of("");
    let nodes =
        [("ash", Worker, "a"), ("elm", Worker, "b"), ("oak", Worker, "b"), ("gate", Edge, "a")];
    for (name, role, zone) in nodes {
        model.join(name, role, resources("4", "16G"), &format!("disk=ssd zone={zone}"));
        model.edit_node(name, |node| node.features = Feature::ALL.into());
    }
    model.hear_from_edges();
    for name in ["db-password", "api-key", "registry"].map(named) {
        let version = model.fleet.stage_secret(&name, sealed, model.now).unwrap();
        assert!(model.carry_out(Intent::SetSecret { name, version, project: None }).executable);
    }
    record("apply-rich-new", &model.plan(apply_pinned(after, false)));
    assert_eq!(model.carry_out(apply_pinned(before, false)).blockers, []);
    model.start_replicas();
    record("apply-rich", &model.plan(apply_pinned(after, true)));
}
