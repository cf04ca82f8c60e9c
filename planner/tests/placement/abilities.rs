//! No cause of change puts a replica on a node that cannot run it.

use std::sync::Arc;

use kit::model::{Model, drain, file};
use shared::api::plan::{BlockerCode, Intent};
use shared::base::digest::Digest;
use shared::spec::image::Image;
use shared::spec::service::Artifact;

fn apply_image(architecture: &str, count: u32, archive: &str) -> Intent {
    let mut file = file(&format!("[service.web]\nimage = 'web:1'\nreplicas = {count}"));
    let spec = Arc::make_mut(&mut file.services[0]);
    spec.architectures = [architecture.into()].into();
    let run = Arc::make_mut(&mut spec.run);
    run.container.as_mut().unwrap().image =
        Image::Shipped { id: Digest::of(architecture), layers: Vec::new() };
    run.artifact =
        Some(Artifact { digest: Digest::of(archive), size: shared::base::units::Size(1) });
    Intent::Apply { file, prune: false, start_empty: false }
}

fn mixed_fleet() -> Model {
    let mut model = Model::of("arm bare one two");
    model.hear_from("arm", |host| host.architecture = Some("arm64".into()));
    for name in ["bare", "one", "two"] {
        model.hear_from(name, |host| {
            host.architecture = Some("amd64".into());
            host.docker_problem = (name == "bare").then(|| "there is no socket".into());
        });
    }
    model
}

#[test]
fn slots_go_only_to_nodes_with_docker_and_the_images_architecture() {
    let mut model = mixed_fleet();
    let blocker = &model.plan(apply_image("s390x", 1, "a")).blockers[0];
    assert_eq!(blocker.code, BlockerCode::NodeCannotRun);
    assert!(blocker.message.contains("arm is arm64, and the image is for s390x"), "{blocker:?}");

    model.carry_out(apply_image("amd64", 3, "a"));
    assert_eq!(model.slots("web"), "1:one 2:two 3:one");
    assert!(model.plan(Intent::Rebalance { max_moves: None }).moves.is_empty());
    let loss = planner::placement::movement::forecast_loss(
        &model.fleet,
        &model.observed,
        &["one".parse().unwrap()],
    )
    .unwrap();
    assert!(
        loss.moves.len() == 2
            && loss.moves.iter().all(|it| it.to.as_ref().unwrap().as_str() == "two")
    );
    model.carry_out(drain("one"));
    assert_eq!(model.slots("web"), "1:two 2:two 3:two");
}

#[test]
fn another_archive_of_the_same_image_changes_nothing() {
    let mut model = mixed_fleet();
    model.carry_out(apply_image("amd64", 1, "first build"));
    assert!(model.plan(apply_image("amd64", 1, "second build")).changes_nothing());
    assert!(!model.plan(apply_image("arm64", 1, "second build")).changes_nothing());
}
