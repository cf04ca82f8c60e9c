//! A message advises only a command whose plan would be taken, and names each obstacle once.

use std::sync::Arc;

use kit::model::{Model, apply, drain, names, resources, table};
use planner::operations::propose;
use shared::api::plan::Intent;
use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::ids::Slot;
use shared::base::text::joined;
use shared::spec::image::Image;
use shared::spec::volume::SlotId;
use shared::wire::node::{Feature, NodeRole};
use state::records::{Operation, Volume};

const DATA: &str = "volumes.data = 'data'";
const HOST_DATA: &str = "volumes.data = { at = 'data', host_path = '/srv/db' }";

/// With `db` running on the first of the workers.
fn with_db(workers: &str, keys: &str) -> Model {
    let mut model = Model::of(workers);
    for name in workers.split(' ') {
        model.edit_node(name, |node| node.features = Feature::ALL.into());
    }
    model.carry_out(apply(&table("db", keys)));
    assert_eq!(model.slots("db"), "1:ash");
    model.start_replicas();
    let db = model.service("db").clone();
    for id in db.volumes_of(Slot(1)) {
        let host_path = db.spec.run.volumes[&id.name].host_path.clone();
        let volume = Volume::new(id, model.node("ash").id, 0);
        model.fleet.set_volume(Volume { host_path, ..volume });
    }
    model
}

fn lose(mut model: Model, node: &str) -> Model {
    let id = model.node(node).id;
    model.observed.nodes.entry(id).or_default().lost = true;
    model
}

/// The refusal, or else the plan's blockers and warnings.
fn said(model: &Model, intent: Intent) -> String {
    match propose(&model.fleet, &model.observed, &Default::default(), intent, model.now) {
        Ok(it) => {
            joined(it.plan.blockers.iter().map(|it| &it.message).chain(&it.plan.warnings), "\n")
        }
        Err(problem) => problem.detail,
    }
}

#[track_caller]
fn assert_advises(said: &str, command: &str, is_advised: bool) {
    assert!(!said.is_empty());
    assert_eq!(said.contains(&format!("`tidewall {command}")), is_advised, "{said}");
}

fn remove(node: &str) -> Intent {
    Intent::RemoveNodes { nodes: names(node), force: false }
}

#[test]
fn a_drain_is_advised_with_the_flag_that_it_needs() {
    for (workers, keys, command) in [
        ("ash elm", "", "node drain ash`"),
        ("ash elm", DATA, "node drain ash --move-volumes`"),
        ("ash elm", HOST_DATA, "node drain ash --stop-persistent`"),
        ("ash", DATA, "node drain ash --stop-persistent`"),
    ] {
        assert_advises(&said(&with_db(workers, keys), remove("ash")), command, true);
    }
    assert_advises(&said(&with_db("ash", ""), remove("ash")), "node drain", false);
}

#[test]
fn a_lost_node_is_to_be_removed_by_force_only_if_that_is_needed() {
    for (keys, command) in [("", "node rm ash`"), (DATA, "node rm --force ash`")] {
        assert_advises(&said(&lose(with_db("ash elm", keys), "ash"), drain("ash")), command, true);
    }
    let attach = || Intent::AttachVolume {
        volume: "db/1/data".parse().unwrap(),
        to: "elm".parse().unwrap(),
        from: "/srv/old".parse().unwrap(),
    };
    let model = with_db("ash elm", DATA);
    assert_advises(&said(&model, attach()), "node rm", false);
    assert_advises(&said(&lose(model, "ash"), attach()), "node rm --force ash`", true);
}

#[test]
fn the_last_proxy_is_not_to_be_drained() {
    let mut model = Model::of("ash");
    for (edge, has_another) in [("one", false), ("two", true)] {
        model.join(edge, NodeRole::Edge, resources("1", "1G"), "");
        for intent in [drain("one"), remove("one")] {
            assert_advises(&said(&model, intent), "proxy drain one`", has_another);
        }
    }
}

#[test]
fn only_data_that_can_move_is_to_be_migrated_and_only_a_backup_restored() {
    let slot: SlotId = "db/1".parse().unwrap();
    let promote = || Intent::Promote { slot: slot.clone(), to: None, host_is_off: false };
    for (workers, keys, can_move) in
        [("ash elm", DATA, true), ("ash", DATA, false), ("ash elm", HOST_DATA, false)]
    {
        for intent in [drain("ash"), promote()] {
            assert_advises(&said(&with_db(workers, keys), intent), "volume migrate db/1", can_move);
        }
    }
    assert_advises(
        &said(&lose(with_db("ash elm", DATA), "ash"), promote()),
        "volume restore",
        false,
    );
}

#[test]
fn the_hosts_own_folder_is_not_to_be_renamed() {
    for (keys, can_be) in [(DATA, true), (HOST_DATA, false)] {
        let renamed = apply(&table("db", &keys.replace("volumes.data", "volumes.rows")));
        assert_advises(
            &said(&with_db("ash", keys), renamed),
            "volume rename db/1/data db/1/rows`",
            can_be,
        );
    }
}

#[test]
fn a_volume_in_use_is_not_to_be_purged() {
    let mut model = with_db("ash elm", DATA);
    model.put("db", DATA, "1:elm");
    assert_advises(
        &said(&model, apply(&table("db", &format!("{DATA}\nenv.V = 2")))),
        "volume purge",
        false,
    );
}

#[test]
fn a_service_without_secrets_has_none_to_take_back() {
    let back = Intent::Rollback { service: "db".parse().unwrap(), to: None };
    assert_advises(&said(&with_db("ash", ""), back), "secret rollback", false);
}

#[test]
fn an_obstacle_that_several_services_meet_is_named_once() {
    let mut model = Model::of("ash");
    model.begin(apply(&table("db", "")));
    let plan = model.plan(apply(&(table("a", "uses = 'db'") + &table("b", "uses = 'db'"))));
    assert_eq!(plan.blockers.len(), 1, "{:?}", plan.blockers);
    assert_advises(&plan.blockers[0].message, "op abort 1`", true);
}

#[test]
fn an_operation_that_is_rolling_back_is_not_to_be_aborted() {
    let mut model = Model::of("ash");
    model.begin(apply(&table("db", "")));
    let running = Operation::clone(model.fleet.running_operations().next().unwrap());
    model
        .fleet
        .set_operation(Operation { failure: Some(Failure::because("it was aborted")), ..running });
    assert_advises(&said(&model, apply(&table("db", "env.V = 2"))), "op abort", false);
}

#[test]
fn a_service_that_scales_by_itself_is_not_to_be_scaled_below_its_range() {
    for (replicas, may_scale) in [("4", true), ("{ min = 4, max = 5, cpu = 1 }", false)] {
        let mut model = Model::of("ash");
        model.carry_out(apply(&table("db", &format!("cpu = 1\nreplicas = {replicas}"))));
        model.start_replicas();
        let said = said(&model, apply(&table("db", "cpu = 4\nupdate.unavailable = 1")));
        assert!(said.contains("if this failed"), "{said}");
        assert_advises(&said, "scale db 1`", may_scale);
    }
}

#[test]
fn an_agent_that_would_ignore_a_key_is_to_be_upgraded_first() {
    let mut model = Model::of("ash");
    model.edit_node("ash", |node| node.features.clear());
    for key in ["tty = true", "health.image = true", "mounts = { '/a' = '/a' }"] {
        let mut file = kit::model::file(&table("web", &format!("image = 'web:1'\n{key}")));
        let run = Arc::make_mut(&mut Arc::make_mut(&mut file.services[0]).run);
        let Some(Image::Registry { digest, .. }) = run.container.as_mut().map(|it| &mut it.image)
        else {
            panic!()
        };
        *digest = Some(Digest::of("web"));
        let said = said(&model, Intent::Apply { file, prune: false, start_empty: false });
        let name = key.split(' ').next().unwrap();
        assert!(said.contains(&format!("`{name}` of web needs a newer agent")), "{said}");
    }
}

#[test]
fn only_a_borrower_that_can_move_is_to_join_its_lender() {
    for (keys, can_move) in [(DATA, true), (HOST_DATA, false)] {
        let mut model = with_db("ash elm", DATA);
        let own = keys.replace("volumes.data", "volumes.own");
        model.put("web", &own, "1:elm");
        let borrower =
            table("web", &format!("{own}\nvolumes.data = {{ at = 'lent', from = 'db' }}"));
        assert_advises(&said(&model, apply(&borrower)), "volume migrate web/1 --to ash`", can_move);
    }
}

#[test]
fn a_job_does_not_follow_a_volume_to_a_node_that_its_placement_leaves_out() {
    for (node, is_blocked) in [("ash", false), ("elm", true)] {
        let keys =
            format!("placement.nodes = ['{node}']\nvolumes.data = {{ at = 'lent', from = 'db' }}");
        let job = format!("[job.report]\ncommand = ['true']\n{keys}");
        let said = said(&with_db("ash elm", DATA), apply(&job));
        let why = "db, report share volumes on ash, which the placement of report does not permit";
        assert_eq!(said, if is_blocked { why } else { "" });
    }
}
