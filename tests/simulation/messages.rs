//! Real plans, wire messages and backups from a busy world, damaged and given to what takes them.

use std::sync::Arc;

use agent::supervisor::{Event, Supervisor};
use engine::{Engine, News};
use kit::model::apply;
use kit::mutation::{feed, feed_json};
use planner::proposal::Approval;
use serde_json::{Value, json};
use shared::api::plan::{Intent, Plan};
use shared::api::status::Status;
use shared::base::digest::Digest;
use shared::base::ids::{RequestId, Slot};
use shared::wire::node::NodeReport;
use shared::wire::proxy::WireRender;
use shared::wire::replica::WantedSet;
use transport::pki::ca;

use crate::coordinators::{engine, plain_round};
use crate::world::World;

fn stack(version: u32) -> Intent {
    apply(&format!(
        "[service.db]\ncommand = [\"works\"]\nvolumes.data = \"data\"\nplacement.nodes = [\"host-1\", \"host-2\"]\n\
         [service.web]\ncommand = [\"works\", {version}]\nuses = [\"db\"]\nroute = \"web.test\"\n\
         replicas = 2\ncpu = 0.5\nupdate.canary = \"10%\"\n\
         [job.report]\ncommand = [\"works\"]\nschedule = \"0 3 * * *\"\n"
    ))
}

fn at_rest() -> World {
    let mut world = World::calm(1);
    world.complete(stack(1));
    world
}

fn with_a_canary() -> World {
    let mut world = at_rest();
    world.begin(stack(2));
    world.pass(std::time::Duration::from_secs(10));
    world
}

fn next_leader(world: &World) -> Engine {
    let mut engine = engine(world.store.load(), 2);
    round(&mut engine, world);
    engine
}

fn round(engine: &mut Engine, world: &World) {
    let _ = plain_round(engine, world.now, |_| Ok(()));
    engine.wake_at();
    engine.status();
}

#[test]
fn any_plan_file_gives_an_error_or_an_operation() {
    let world = at_rest();
    let (web, to) = ("web".parse().unwrap(), "host-2".parse().unwrap());
    let intents = [
        stack(2),
        Intent::Scale { service: web, count: 3 },
        Intent::Migrate { service: "db".parse().unwrap(), slot: Slot(1), to },
        kit::model::drain("host-3"),
    ];
    let plans = intents.clone().map(|it| world.engine.preview(it, world.now).unwrap().to_json());
    feed_json(&plans, 200, |bytes| {
        let Ok(document) = serde_json::from_slice::<Value>(bytes) else { return false };
        let verified = Plan::verified(&String::from_utf8_lossy(bytes)).is_ok();
        let _ = serde_json::from_value(document).map(|plan| world.engine.replan(&plan, world.now));
        verified
    });
    // Anyone can seal a plan, so what it asks for gets to the planner unchecked.
    feed_json(&intents.map(|intent| json!(intent)), 600, |bytes| {
        let Ok(intent) = serde_json::from_slice(bytes) else { return false };
        let Ok(plan) = world.engine.preview(intent, world.now) else { return false };
        let mut engine = next_leader(&world);
        if let Ok(plan) = engine.preview(plan.intent, world.now) {
            let approval = Approval { approver: String::new(), request: RequestId::from_bits(0) };
            let _ = engine.submit(plan, Default::default(), approval, world.now);
            round(&mut engine, &world);
        }
        true
    });
}

#[test]
fn any_report_of_a_node_leaves_the_coordinator_running() {
    let mut world = with_a_canary();
    let reports: Vec<_> = world.hosts.iter_mut().map(|(id, host)| (*id, host.report())).collect();
    for (node, report) in &reports {
        feed_json(&[json!(report)], 60, |bytes| {
            let Ok(damaged) = serde_json::from_slice::<NodeReport>(bytes) else { return false };
            let mut engine = next_leader(&world);
            for (id, report) in &reports {
                let report = if id == node { &damaged } else { report };
                engine.handle(*id, News::Heard(Some(Arc::new(report.clone()))), world.now);
            }
            round(&mut engine, &world);
            true
        });
    }
}

#[test]
fn any_order_or_status_gives_an_error_or_is_taken() {
    let world = with_a_canary();
    let sets: Vec<_> = world.hosts.values().map(|host| json!(host.wanted)).collect();
    feed_json(&sets, 1000, |bytes| {
        let Ok(set) = serde_json::from_slice::<WantedSet>(bytes) else { return false };
        let _ = set.recovery_snapshot.as_ref().map(state::records::NodeRecords::read);
        Supervisor::default().handle(Event::Wanted(set.into()), world.now.moment);
        true
    });
    let proxies = world.hosts.values().filter_map(|host| host.proxy.as_ref()?.render.clone());
    let renders: Vec<_> = proxies.collect();
    let held = Some(&*renders[0]);
    let sent = renders.iter().flat_map(|it| [None, held].map(|held| WireRender::new(it, held)));
    feed_json(&sent.map(|render| json!(render)).collect::<Vec<_>>(), 1000, |bytes| {
        serde_json::from_slice(bytes).is_ok_and(|render: WireRender| render.receive(held).is_ok())
    });
    feed_json(&[json!(world.engine.status())], 500, |it| {
        serde_json::from_slice::<Status>(it).is_ok()
    });
}

fn backup(keys: &std::path::Path, records: &[u8]) -> Vec<u8> {
    let manifest = json!({
        "format": 1, "store_format": 1, "tidewall_version": "0", "created_at": "2026-01-01T00:00:00Z"
    });
    let key = |name| (format!("keys/{name}"), std::fs::read(keys.join(name)).unwrap());
    let mut entries = vec![
        ("manifest.json".to_owned(), manifest.to_string().into_bytes()),
        key(ca::CA_FILE),
        key(ca::KEY_FILE),
        ("records/000001.jsonl".into(), records.to_vec()),
        (format!("artifacts/{}", Digest::of("x").hex()), b"x".to_vec()),
    ];
    let sums: String =
        entries.iter().map(|(name, it)| format!("{name} {}\n", Digest::of(it))).collect();
    entries.push(("checksum".into(), Digest::of(sums).to_string().into_bytes()));
    let mut tar = tar::Builder::new(Vec::new());
    for (name, content) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, name, &content[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

#[test]
fn any_backup_gives_an_error_or_a_summary() {
    let (world, keys) = (with_a_canary(), tempfile::tempdir().unwrap());
    ca::Authority::open_or_create(keys.path()).unwrap();
    let records = world.store.load().into_iter().filter(|it| it.key().parts().0 != "event");
    let records: Vec<_> = records.map(|record| json!(record)).collect();
    let lines = |records: &[Value]| records.iter().map(|it| format!("{it}\n")).collect::<String>();
    let is_sound = |bytes: &[u8]| coordinator::backup::check(bytes).is_ok();
    feed(&[backup(keys.path(), lines(&records).as_bytes())], 200, is_sound);
    // With a checksum that fits the damage.
    feed_json(&[json!(records)], 200, |bytes| {
        let records: Vec<Value> = serde_json::from_slice(bytes).unwrap_or_default();
        is_sound(&backup(keys.path(), lines(&records).as_bytes()))
    });
}
