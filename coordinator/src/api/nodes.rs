//! Routes that the coordinator answers by calling one node's agent, and finding those to scrape.

use actix_web::web::{Data, Json, Path, Query, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use shared::api::requests::ExporterQuery;
use shared::base::ids::NodeName;
use shared::wire::Problem;
use shared::wire::manual::HandBack;
use shared::wire::node::NodeRole;
use state::records::Lifecycle;
use transport::client::Client;
use transport::http::handlers::{Handled, handle};
use transport::http::metrics::relay;
use transport::http::server::Answer;
use transport::routes::agent as agent_routes;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{
    GetHaproxyMetrics, GetMetrics, GetNodeMetrics, HandBackNode, ListTargets, PreviewHandBack,
    TargetGroup, TargetQuery, Who,
};

use super::{ApiState, Caller};

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(GetNodeMetrics, metrics),
        handle(GetHaproxyMetrics, haproxy_metrics),
        handle(ListTargets, targets),
        handle(PreviewHandBack, differences),
        handle(HandBackNode, resume),
    ]
}

async fn agent(api: &ApiState, name: NodeName) -> Result<Client, Problem> {
    let node =
        api.fleet.read(move |engine, _| engine.fleet().existing_node(&name).cloned()).await?;
    api.agent(&node)
}

async fn differences(api: Data<ApiState>, name: Path<NodeName>) -> Answer<Json<HandBack>> {
    Ok(Json(api.fleet.read(move |engine, _| engine.hand_back(&name)).await?))
}

/// The agent owns its mode, and the engine learns of the change from its next report.
async fn resume(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<NodeName>,
) -> Answer<NoContent> {
    let agent = agent(&api, name.clone()).await?;
    api.audit(&caller, format!("node resume {name}")).await?;
    agent.execute(agent_routes::EndManualMode::request().verbatim()).await?;
    Ok(NoContent)
}

async fn metrics(api: Data<ApiState>, name: Path<NodeName>) -> Answer<HttpResponse> {
    let agent = agent(&api, name.into_inner()).await?;
    Ok(relay(agent.execute(agent_routes::GetMetrics::request()).await?))
}

async fn haproxy_metrics(
    api: Data<ApiState>,
    name: Path<NodeName>,
    Query(query): Query<ExporterQuery>,
) -> Answer<HttpResponse> {
    let agent = agent(&api, name.into_inner()).await?;
    Ok(relay(agent.execute(agent_routes::GetHaproxyMetrics::request(&query)).await?))
}

async fn targets(
    api: Data<ApiState>,
    request: HttpRequest,
    Query(query): Query<TargetQuery>,
) -> Answer<Json<Vec<TargetGroup>>> {
    let nodes = api.fleet.read(|engine, _| {
        let joined =
            engine.fleet().nodes_by_name().filter(|node| node.lifecycle != Lifecycle::Expected);
        Ok(joined.cloned().collect::<Vec<_>>())
    });
    let nodes = nodes.await?;
    // Whatever name or address reached this route reaches the others.
    let coordinator = request.connection_info().host().to_owned();
    let group = |address: &str, job: &str, instance: &str, path: &str| TargetGroup {
        targets: vec![address.into()],
        labels: [
            ("job", job),
            ("instance", instance),
            ("__metrics_path__", path),
            ("__scheme__", "https"),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into(),
    };
    let mut groups = vec![group(
        &coordinator,
        "tidewall-coordinator",
        "coordinator",
        GetMetrics::request().path(),
    )];
    for node in nodes {
        let all = ExporterQuery::default();
        let (address, of_agent, of_haproxy) = if query.direct {
            (
                node.host.address.to_string(),
                agent_routes::GetMetrics::request(),
                agent_routes::GetHaproxyMetrics::request(&all),
            )
        } else {
            (
                coordinator.clone(),
                GetNodeMetrics::request(&node.name),
                GetHaproxyMetrics::request(&node.name, &all),
            )
        };
        let mut jobs = vec![("tidewall-agent", of_agent)];
        if node.has_role(NodeRole::Edge) {
            jobs.push(("tidewall-haproxy", of_haproxy));
        }
        for (job, scrape) in jobs {
            let mut group = group(&address, job, node.name.as_str(), scrape.path());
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
