//! Routes that the coordinator answers by calling one node's agent, and finding those to scrape.

use std::collections::BTreeMap;

use actix_web::web::{Data, Json, Path, Query, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use reqwest::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shared::api::requests::ExporterQuery;
use shared::base::ids::NodeName;
use shared::wire::Problem;
use shared::wire::manual::HandBack;
use shared::wire::node::NodeRole;
use state::records::Lifecycle;
use transport::client::Client;
use transport::http::metrics::relay;
use transport::http::server::Answer;

use super::{Caller, Shared};

async fn agent(shared: &Shared, name: NodeName) -> Result<Client, Problem> {
    let node =
        shared.fleet.read(move |engine, _| engine.fleet().existing_node(&name).cloned()).await?;
    shared.agent(node.id, &node.host)
}

pub async fn differences(shared: Data<Shared>, name: Path<NodeName>) -> Answer<Json<HandBack>> {
    Ok(Json(shared.fleet.read(move |engine, _| engine.hand_back(&name)).await?))
}

/// The agent owns its mode, and the engine learns of the change from its next report.
pub async fn resume(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<NodeName>,
) -> Answer<HttpResponse> {
    let agent = agent(&shared, name.clone()).await?;
    shared.audit(&caller, format!("node resume {name}")).await?;
    agent.send(agent.request(Method::DELETE, "/v1/manual")).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn metrics(shared: Data<Shared>, name: Path<NodeName>) -> Answer<HttpResponse> {
    let agent = agent(&shared, name.into_inner()).await?;
    Ok(relay(agent.send(agent.request(Method::GET, "/metrics")).await?))
}

pub async fn haproxy_metrics(
    shared: Data<Shared>,
    name: Path<NodeName>,
    Query(query): Query<ExporterQuery>,
) -> Answer<HttpResponse> {
    let agent = agent(&shared, name.into_inner()).await?;
    Ok(relay(agent.send(agent.request(Method::GET, "/metrics/haproxy").query(&query)).await?))
}

#[derive(Deserialize, JsonSchema)]
pub struct TargetQuery {
    /// Gives the agents' own addresses, which open only to an administrator's certificate.
    #[serde(default)]
    direct: bool,
}

/// As in Prometheus's HTTP service discovery.
#[derive(Serialize, JsonSchema)]
pub struct TargetGroup {
    targets: Vec<String>,
    labels: BTreeMap<String, String>,
}

pub async fn targets(
    shared: Data<Shared>,
    request: HttpRequest,
    Query(query): Query<TargetQuery>,
) -> Answer<Json<Vec<TargetGroup>>> {
    let nodes = shared.fleet.read(|engine, _| {
        let joined =
            engine.fleet().nodes_by_name().filter(|node| node.lifecycle != Lifecycle::Expected);
        Ok(joined.cloned().collect::<Vec<_>>())
    });
    let nodes = nodes.await?;
    // Whatever name or address reached this route reaches the others.
    let coordinator = request.connection_info().host().to_owned();
    let group = |address: &str, job: &str, instance: &str, path: String| TargetGroup {
        targets: vec![address.into()],
        labels: [
            ("job", job),
            ("instance", instance),
            ("__metrics_path__", &path),
            ("__scheme__", "https"),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into(),
    };
    let mut groups =
        vec![group(&coordinator, "tidewall-coordinator", "coordinator", "/metrics".into())];
    for node in nodes {
        let (address, prefix) = match query.direct {
            true => (node.host.address.to_string(), String::new()),
            false => (coordinator.clone(), format!("/v1/nodes/{}", node.name)),
        };
        let haproxy =
            node.has_role(NodeRole::Edge).then_some(("tidewall-haproxy", "/metrics/haproxy"));
        for (job, path) in [("tidewall-agent", "/metrics")].into_iter().chain(haproxy) {
            let mut group = group(&address, job, node.name.as_str(), format!("{prefix}{path}"));
            let own = node.grant.labels.iter().map(|(name, value)| {
                let name = name.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                (format!("__meta_tidewall_label_{name}"), value.to_string())
            });
            group.labels.extend(own.chain([
                ("group".into(), node.grant.group.to_string()),
                ("__meta_tidewall_address".into(), node.host.address.ip().to_string()),
            ]));
            groups.push(group);
        }
    }
    Ok(Json(groups))
}
