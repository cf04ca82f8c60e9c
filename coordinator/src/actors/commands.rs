//! Every change that a request can make. Each is one step of the Fleet actor, and answers once it is
//! on disk.

use shared::wire::mesh::{MeshFitness, MeshOffer, WantedMesh};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use planner::authority::{may_plan, may_run, may_steer};
use planner::proposal::Approval;
use planner::recovery::NodeAnswers;
use planner::views::sources::LogSource;
use shared::api::absence::{Goal, Progress};
use shared::api::access::{Access, AccessRequest, Role};
use shared::api::backups::BackupStatus;
use shared::api::certificates::CertificateStatus;
use shared::api::plan::Plan;
use shared::api::recovery::{HoldReport, Resolution};
use shared::api::requests::{Frozen, Resumed, TokenRequest};
use shared::api::runs::RunRequest;
use shared::api::secrets::{SecretUpload, StagedSecret};
use shared::base::digest::Digest;
use shared::base::ids::{
    FleetId, FleetName, NodeId, NodeName, OperationId, ReplicaId, ServiceName, Slot, TokenName,
};
use shared::base::units::Timestamp;
use shared::spec::edge::Keyring;
use shared::spec::route::Host;
use shared::spec::secret::SecretName;
use shared::wire::credentials::{CaTrust, Revocations};
use shared::wire::node::{Feature, HostFacts, Rejoining};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Applicant;
use state::records::{AccessToken, JoinToken, Node};

use super::handle::FleetHandle;
use super::keys::reseal_strays;
use crate::keys::Keys;

#[derive(Clone, Copy)]
pub enum Steering {
    Abort,
    Pause,
    Resume,
}

impl FleetHandle {
    pub async fn audit(&self, who: String, action: String) -> Result<(), Problem> {
        self.command(move |engine, now| {
            engine.audit(&who, action, None, now);
            Ok(())
        })
        .await
    }

    /// `None` for a plan that changes nothing.
    pub async fn submit(
        &self,
        plan: Plan,
        keys: Keyring,
        role: Role,
        approval: Approval,
        fleet_keys: Keys,
    ) -> Result<Option<OperationId>, Problem> {
        self.command(move |engine, now| {
            may_plan(&role, engine.fleet(), &plan.intent)?;
            let is_repeated = engine.fleet().operations().any(|it| it.request == approval.request);
            if !is_repeated {
                fleet_keys.check_sealed_values(engine.fleet(), &plan.intent)?;
            }
            engine.submit(plan, keys, approval, now)
        })
        .await
    }

    /// The audit log has it only if it changes anything.
    pub async fn steer(
        &self,
        id: OperationId,
        steering: Steering,
        role: Role,
        who: String,
    ) -> Result<(), Problem> {
        self.command(move |engine, now| {
            may_steer(&role, engine.fleet(), engine.existing_operation(id)?)?;
            let before = engine.fleet().write_count();
            let (action, steered) = match steering {
                Steering::Abort => ("op abort", engine.abort(id, now)),
                Steering::Pause => ("op pause", engine.set_paused(id, true, now)),
                Steering::Resume => ("op resume", engine.set_paused(id, false, now)),
            };
            steered?;
            if engine.fleet().write_count() != before {
                engine.audit(&who, action.into(), Some(id), now);
            }
            Ok(())
        })
        .await
    }

    pub async fn promote(&self, service: ServiceName, who: String) -> Result<OperationId, Problem> {
        self.command(move |engine, now| engine.promote(&service, &who, now)).await
    }

    pub async fn name_fleet(&self, name: FleetName, who: String) -> Result<(), Problem> {
        self.command(move |engine, now| engine.name_fleet(name, &who, now)).await
    }

    pub async fn freeze(&self, who: String) -> Result<Frozen, Problem> {
        self.command(|engine, now| {
            engine.audit(&who, "freeze".into(), None, now);
            Ok(Frozen { was_frozen: engine.set_frozen(Some(who), now) })
        })
        .await
    }

    pub async fn resume(&self, who: String) -> Result<Resumed, Problem> {
        self.command(move |engine, now| {
            engine.refuse_on_hold()?;
            engine.audit(&who, "resume".into(), None, now);
            Ok(Resumed {
                brake: engine.lift_brake(),
                was_frozen: engine.set_frozen(None, now),
                groups: engine.resume_reboots(),
            })
        })
        .await
    }

    pub async fn end_hold(
        &self,
        answers: NodeAnswers,
        revocations: Revocations,
        resolution: Resolution,
        who: String,
        keys: Keys,
    ) -> Result<HoldReport, Problem> {
        self.command(move |engine, now| {
            let report = engine.end_hold(&answers, &revocations, resolution, &who, now);
            reseal_strays(&keys, engine);
            Ok(report)
        })
        .await
    }

    pub async fn observe_keys(
        &self,
        reports: BTreeMap<NodeName, Result<CaTrust, String>>,
    ) -> Result<(), Problem> {
        self.command(move |engine, _| {
            for (name, report) in reports {
                engine.observe_keys(name, report);
            }
            Ok(())
        })
        .await
    }

    pub async fn carry_over(&self, who: String, name: String) -> Result<(), Problem> {
        self.command(move |engine, now| engine.carry_over(&who, name, now)).await
    }

    pub async fn begin_run(
        &self,
        mut request: RunRequest,
        role: Role,
        who: String,
    ) -> Result<(), Problem> {
        self.command(move |engine, now| {
            request.service = engine.fleet().find_service(&request.service)?;
            may_run(&role, engine.fleet(), &request.service)?;
            engine.request_run(request, &who, now)
        })
        .await
    }

    pub async fn stop_run(&self, id: ReplicaId, role: Role, who: String) -> Result<(), Problem> {
        self.command(move |engine, now| {
            may_run(&role, engine.fleet(), &engine.existing_task(id)?.service)?;
            engine.stop_run(id, &who, now);
            Ok(())
        })
        .await
    }

    pub async fn request_backups(
        &self,
        service: Option<ServiceName>,
        who: String,
    ) -> Result<Vec<BackupStatus>, Problem> {
        self.command(move |engine, now| engine.request_backups(service.as_ref(), &who, now)).await
    }

    pub async fn stop_backups(
        &self,
        service: Option<ServiceName>,
        who: String,
    ) -> Result<(), Problem> {
        self.command(move |engine, now| engine.stop_backups(service.as_ref(), &who, now)).await
    }

    /// Picks the replica in which `program` is to run, and audits that.
    pub async fn begin_exec(
        &self,
        service: ServiceName,
        slot: Option<Slot>,
        program: String,
        who: String,
    ) -> Result<LogSource, Problem> {
        self.command(move |engine, now| {
            let replica = engine.view().replica_to_enter(&service, slot)?;
            let action =
                format!("exec in {service}/{} on {}: {program}", replica.slot, replica.node.name);
            engine.audit(&who, action, None, now);
            Ok(replica)
        })
        .await
    }

    /// The value in force keeps its version, and so does the last that was staged.
    pub async fn stage_secret(
        &self,
        typed: SecretName,
        SecretUpload { value, project }: SecretUpload,
        keys: Keys,
    ) -> Result<StagedSecret, Problem> {
        self.command(move |engine, now| {
            let name = engine.fleet().find_secret(&typed, project.as_ref())?;
            let vault = keys.vault(engine.fleet());
            let version = match vault.version_of(engine.fleet(), &name, &value) {
                Some(version) => version,
                None => engine.stage_secret(&name, |it| vault.seal(&name, it, &value), now)?,
            };
            Ok(StagedSecret { name, version })
        })
        .await
    }

    /// The stored name of a service that the role may run commands in.
    pub async fn own_service(
        &self,
        role: Role,
        typed: ServiceName,
    ) -> Result<ServiceName, Problem> {
        self.read(move |engine, _| {
            let name = engine.fleet().find_service(&typed)?;
            may_run(&role, engine.fleet(), &name).map(|()| name)
        })
        .await
    }

    pub async fn renew_host_certificate(
        &self,
        host: Host,
        who: String,
    ) -> Result<CertificateStatus, Problem> {
        self.command(move |engine, now| {
            let certificate = engine.renew_certificate(&host, now)?;
            engine.audit(&who, format!("cert renew {host}"), None, now);
            Ok(certificate)
        })
        .await
    }

    pub async fn note_administrator(
        &self,
        name: String,
        expires_at: Timestamp,
        who: String,
    ) -> Result<(), Problem> {
        self.command(move |engine, now| {
            engine.note_certificate(&name, expires_at, now)?;
            let action = format!("issued a certificate to {name}, until {expires_at}");
            engine.audit(&who, action, None, now);
            Ok(())
        })
        .await
    }

    pub async fn revoke_administrator(&self, name: String, who: String) -> Result<(), Problem> {
        self.command(move |engine, now| engine.revoke_certificates(&name, &who, now)).await
    }

    /// Returns when it expires.
    pub async fn add_access_token(
        &self,
        request: AccessRequest,
        secret: Digest,
        created_by: String,
    ) -> Result<Timestamp, Problem> {
        self.command(move |engine, now| {
            let expires_at = now.wall + request.valid_for;
            let access = Access { name: request.name, role: request.role, created_by, expires_at };
            engine.add_access_token(AccessToken { secret, access }, now).map(|()| expires_at)
        })
        .await
    }

    /// Returns when it expires.
    pub async fn add_join_token(
        &self,
        TokenRequest { grant, valid_for }: TokenRequest,
        secret: Digest,
        who: String,
    ) -> Result<Timestamp, Problem> {
        self.command(move |engine, now| {
            let expires_at = now.wall + valid_for;
            let action = format!("made a join token for group {}, until {expires_at}", grant.group);
            let token = JoinToken { secret, grant, expires_at, created_by: who.clone() };
            engine.add_join_token(token, now)?;
            engine.audit(&who, action, None, now);
            Ok(expires_at)
        })
        .await
    }

    pub async fn revoke_token(&self, name: TokenName, who: String) -> Result<(), Problem> {
        self.command(move |engine, now| engine.revoke_access_token(&name, &who, now)).await
    }

    pub async fn join(
        &self,
        applicant: Applicant,
        rejoins: Option<Rejoining>,
        features: BTreeSet<Feature>,
        fitness: MeshFitness,
    ) -> Result<(Arc<Node>, FleetId), Problem> {
        self.command(move |engine, now| {
            if !planner::proposal::features_in_use(engine.fleet()).is_subset(&features) {
                let detail = "this agent is too old for the fleet; upgrade Tidewall on its host";
                return Err(Problem::new(ProblemCode::BadRequest, detail));
            }
            let node = match rejoins {
                Some(node) => engine.rejoin(node, applicant, now)?,
                None => {
                    engine.fleet().check_mesh_fitness(applicant.host.address.ip(), &fitness)?;
                    engine.join(applicant, now)?
                }
            };
            Ok((node, engine.fleet().counters().fleet))
        })
        .await
    }

    pub async fn hello(&self, node: NodeId, host: HostFacts) -> Result<(), Problem> {
        self.command(move |engine, _| engine.hello(node, host)).await
    }

    pub async fn offer_to_mesh(
        &self,
        node: NodeId,
        offer: MeshOffer,
        source: Option<std::net::IpAddr>,
    ) -> Result<Option<WantedMesh>, Problem> {
        self.command(move |engine, now| engine.offer_to_mesh(node, offer, source, now)).await
    }

    pub async fn readdress(&self, node: NodeId, host: HostFacts) -> Result<(), Problem> {
        self.command(move |engine, now| engine.readdress(node, host, now)).await
    }

    pub async fn step_absence(&self, node: NodeId, goal: Goal) -> Result<Progress, Problem> {
        let seed = files::random::random_bits();
        self.command(move |engine, now| engine.step_absence(node, goal, seed, now)).await
    }
}
