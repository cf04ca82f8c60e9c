//! Streams a service's output. Each node is asked at its own pace, so a slow one delays no other.
//!
//! The caller is told how far each log has been read, and so can go on at any coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{Bytes, Data, Json, Path, ReqData};
use futures_util::stream;
use planner::authority::may_read;
use planner::views::sources::LogSource;
use shared::base::ids::{NodeId, ReplicaId, ServiceName};
use shared::wire::logs::{FollowRequest, LogPosition, ReplicaLog, ReplicaLogQuery, ServiceLog};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use transport::client::Client;
use transport::http::server::Answer;

use super::{attributed, fetch, warning};
use crate::api::{ApiState, Caller};

const PAUSE: Duration = Duration::from_millis(100);
/// A quiet stream has an empty document this often, by which each end knows that the other is there.
const BEAT: Duration = Duration::from_secs(1);

struct Followed {
    source: LogSource,
    /// Whether the fleet still has it.
    is_listed: bool,
    is_exhausted: bool,
    has_more: bool,
    has_been_warned_of: bool,
}

/// Each with the source as it was known before the call.
type NodeLogs = (NodeId, Vec<(LogSource, Result<ReplicaLog, Problem>)>);

struct Follower {
    api: Data<ApiState>,
    caller: Caller,
    service: ServiceName,
    request: FollowRequest,
    commits: watch::Receiver<()>,
    followed: BTreeMap<ReplicaId, Followed>,
    agents: BTreeMap<NodeId, Client>,
    pending: JoinSet<NodeLogs>,
    asked: BTreeSet<NodeId>,
    /// No further source will come: the run has ended, or the service is gone.
    is_settled: bool,
    is_over: bool,
}

async fn ask_node(
    node: NodeId,
    agent: Client,
    calls: Vec<(LogSource, ReplicaLogQuery)>,
) -> NodeLogs {
    let (mut answers, mut silence) = (Vec::new(), None::<Problem>);
    for (source, query) in calls {
        let answer = match &silence {
            Some(problem) => Err(problem.clone()),
            None => fetch(&agent, &source, query).await,
        };
        silence = answer.as_ref().err().filter(|it| it.code == ProblemCode::Unavailable).cloned();
        answers.push((source, answer));
    }
    (node, answers)
}

impl Follower {
    async fn relist(&mut self) -> Result<(), Problem> {
        let (name, query) = (self.service.clone(), self.request.query);
        let listing = self.api.fleet.read(move |engine, _| {
            let has_ended = |run| engine.fleet().task(run).is_none_or(|it| it.state().has_ended());
            let is_settled = query.run.map_or(engine.fleet().service(&name).is_none(), has_ended);
            Ok((engine.view().log_sources(&name, query), is_settled))
        });
        let sources;
        (sources, self.is_settled) = listing.await?;
        for followed in self.followed.values_mut() {
            (followed.is_listed, followed.source.has_ended) = (false, true);
        }
        for source in sources {
            let followed = self.followed.entry(source.id).or_insert_with(|| Followed {
                source: source.clone(),
                is_listed: true,
                is_exhausted: false,
                has_more: true,
                has_been_warned_of: false,
            });
            (followed.source, followed.is_listed) = (source, true);
        }
        Ok(())
    }

    fn ask_idle_nodes(&mut self) -> Result<(), Problem> {
        let mut by_node = BTreeMap::<NodeId, Vec<&Followed>>::new();
        for followed in self.followed.values().filter(|it| !it.is_exhausted) {
            by_node.entry(followed.source.node.id).or_default().push(followed);
        }
        self.agents.retain(|node, _| by_node.contains_key(node));
        for (node, all) in by_node.into_iter().filter(|(node, _)| self.asked.insert(*node)) {
            let agent = match self.agents.get(&node) {
                Some(agent) => agent.clone(),
                None => self.api.agent(&all[0].source.node)?,
            };
            self.agents.insert(node, agent.clone());
            let FollowRequest { query, positions } = &self.request;
            let call = |Followed { source, .. }: &&Followed| {
                let after =
                    positions.get(&source.id).map_or(Some(LogPosition::default()), |it| *it);
                (source.clone(), ReplicaLogQuery { tail: query.tail, since: query.since, after })
            };
            let calls = all.iter().map(call).collect();
            let is_urgent = all.iter().any(|followed| followed.has_more);
            self.pending.spawn_local(async move {
                if !is_urgent {
                    sleep(PAUSE).await;
                }
                ask_node(node, agent, calls).await
            });
        }
        Ok(())
    }

    fn take(&mut self, (node, answers): NodeLogs, batch: &mut ServiceLog) {
        self.asked.remove(&node);
        for (source, answer) in answers {
            let Some(followed) = self.followed.get_mut(&source.id) else { continue };
            followed.has_more = answer.as_ref().is_ok_and(|log| log.has_more);
            let is_closed = source.has_ended || answer.as_ref().is_ok_and(|log| log.is_closed);
            followed.is_exhausted = is_closed && !followed.has_more;
            match answer {
                Ok(ReplicaLog { lines, position, has_gap, .. }) => {
                    followed.has_been_warned_of = false;
                    if has_gap {
                        let why = "some lines were overwritten before they could be read";
                        batch.warnings.push(warning(&self.service, &source, why));
                    }
                    batch.lines.extend(attributed(lines, &source));
                    if self.request.positions.insert(source.id, Some(position))
                        != Some(Some(position))
                    {
                        batch.positions.insert(source.id, Some(position));
                    }
                }
                // Its node has not been told of it yet, or has nothing of it left.
                Err(problem) if problem.code == ProblemCode::NotFound => {}
                Err(problem) => {
                    if !std::mem::replace(&mut followed.has_been_warned_of, true) {
                        batch.warnings.push(warning(&self.service, &source, problem));
                    }
                }
            }
        }
        batch.lines.sort_by_key(|line| line.line.at);
    }

    /// `None` ends the stream. The caller learns why when it asks again.
    async fn next_batch(&mut self) -> Option<ServiceLog> {
        let (mut batch, beat) = (ServiceLog::default(), Instant::now() + BEAT);
        self.caller.confirmed(&self.api).ok().filter(|_| !self.is_over)?;
        loop {
            self.followed.retain(|_, followed| followed.is_listed || !followed.is_exhausted);
            let positions = &mut self.request.positions;
            let gone = positions.extract_if(.., |id, _| !self.followed.contains_key(id));
            batch.gone.extend(gone.map(|(id, _)| id));
            self.is_over = self.is_settled && self.followed.values().all(|it| it.is_exhausted);
            batch.is_complete = self.is_over && self.request.query.run.is_some();
            if self.is_over || !batch.positions.is_empty() || !batch.warnings.is_empty() {
                return Some(batch);
            }
            self.ask_idle_nodes().ok()?;
            tokio::select! {
                Some(answers) = self.pending.join_next() => self.take(answers.ok()?, &mut batch),
                changed = self.commits.changed() => {
                    changed.ok()?;
                    self.relist().await.ok()?;
                }
                () = sleep_until(beat) => return Some(batch),
            }
        }
    }
}

pub async fn follow(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
    Json(request): Json<FollowRequest>,
) -> Answer<HttpResponse> {
    let name = super::stored_name(&api, name.into_inner(), caller.role.clone()).await?;
    let (service, query, role) = (name.clone(), request.query, caller.role.clone());
    api.fleet
        .read(move |engine, _| {
            may_read(&role, engine.fleet(), &service)?;
            engine.view().check_log_query(&service, query)
        })
        .await?;
    let mut follower = Follower {
        commits: api.fleet.commits(),
        api,
        caller: caller.into_inner(),
        service: name,
        request,
        followed: BTreeMap::new(),
        agents: BTreeMap::new(),
        pending: JoinSet::new(),
        asked: BTreeSet::new(),
        is_settled: false,
        is_over: false,
    };
    follower.relist().await?;
    let lines = stream::unfold(follower, async |mut follower| {
        let mut line = serde_json::to_vec(&follower.next_batch().await?).ok()?;
        line.push(b'\n');
        Some((Ok::<_, Infallible>(Bytes::from(line)), follower))
    });
    Ok(HttpResponse::Ok().content_type("application/x-ndjson").streaming(lines))
}
