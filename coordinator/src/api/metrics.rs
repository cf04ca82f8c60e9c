//! The fleet's status, as OpenMetrics.

use actix_web::HttpResponse;
use actix_web::web::Data;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shared::status::Status;
use shared::text::joined;
use shared::wire::{Problem, ProblemCode};
use transport::server::Answer;

use super::Shared;

type Labels = Vec<(&'static str, String)>;

pub async fn serve(shared: Data<Shared>) -> Answer<HttpResponse> {
    let status = shared.fleet.read(|engine, _| Ok(engine.status())).await?;
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry(&status))
        .map_err(|error| Problem::new(ProblemCode::Internal, error))?;
    Ok(HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(text))
}

/// Made afresh for each scrape, so that no series outlives its subject.
fn registry(status: &Status) -> Registry {
    let mut registry = Registry::with_prefix("tidewall");
    // Samples with equal labels add up.
    let mut gauge = |name: &str, help: &str, samples: &mut dyn Iterator<Item = (Labels, i64)>| {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value);
        }
        registry.register(name, help, family);
    };
    let nodes = |label: &'static str, value: fn(&shared::status::NodeStatus) -> String| {
        status
            .nodes
            .iter()
            .map(move |node| (vec![("group", node.group.to_string()), (label, value(node))], 1))
    };
    gauge("nodes", "Nodes, by state", &mut nodes("state", |node| node.state.to_string()));
    gauge(
        "nodes_by_verdict",
        "Nodes, by what scale-down makes of them",
        &mut nodes("verdict", |node| node.upkeep.verdict.to_string()),
    );
    let mut by_upkeep = nodes("state", |node| node.upkeep.upkeep_state.to_string())
        .zip(&status.nodes)
        .map(|((mut labels, one), node)| {
            labels.push(("reason", joined(node.upkeep.upkeep_reason, "")));
            (labels, one)
        });
    gauge(
        "nodes_by_upkeep",
        "Nodes, by how far they are on their way out, and why",
        &mut by_upkeep,
    );
    let mut desired = status
        .groups
        .iter()
        .filter_map(|group| Some((vec![("group", group.name.to_string())], group.desired?.into())));
    gauge("group_desired_nodes", "The size that the group's provider keeps", &mut desired);
    registry
}
