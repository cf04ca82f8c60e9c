//! Gives a host's installer an order through one of its daemons, and first the package if it lacks that.

use std::time::Duration;

use files::blobs::Blobs;
use files::installer::Installer;
use planner::operations::package::{Callee, InstallerCall};
use shared::wire::package::{InstallerPhase, InstallerReport};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::routes::{agent, peer};

use crate::artifacts::replication::Replicator;
use crate::coordinators::Coordinators;

/// Between the calls to one host.
const PAUSE: Duration = Duration::from_millis(250);
/// The answer is read from a file, so a daemon that takes longer is asked again.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Installers {
    pub own: Installer,
    pub coordinators: Coordinators,
    pub credential: LiveCredential,
    pub artifacts: Replicator,
    pub blobs: Blobs,
}

impl Installers {
    pub async fn call(self, call: InstallerCall) -> Result<InstallerReport, Problem> {
        if call.number > 0 {
            tokio::time::sleep(PAUSE).await;
        }
        let report = self.instruct(&call).await?;
        if report.phase != InstallerPhase::LacksPackage {
            return Ok(report);
        }
        let (digest, file) = (call.order.package, self.blobs.path(call.order.package));
        self.artifacts.fetch(digest).await?;
        match (self.client(&call.callee)?, &call.callee) {
            (Some(it), Callee::Agent(_)) => it.upload_blob(agent::PutBlob, digest, &file).await?,
            (Some(it), _) => it.upload_blob(peer::PutBlob, digest, &file).await?,
            (None, _) if file.exists() => {}
            (None, _) => return Err(Problem::new(ProblemCode::NotFound, "the package is gone")),
        }
        self.instruct(&call).await
    }

    async fn instruct(&self, call: &InstallerCall) -> Result<InstallerReport, Problem> {
        let request = match call.callee {
            Callee::Agent(_) => agent::InstructInstaller::request(&call.order),
            Callee::Coordinator(_) => peer::InstructInstaller::request(&call.order),
        };
        match self.client(&call.callee)? {
            Some(daemon) => daemon.execute(request.timeout(TIMEOUT)).await,
            None => self.own.instruct(&call.order),
        }
    }

    /// `None` for this coordinator itself.
    fn client(&self, callee: &Callee) -> Result<Option<Client>, Problem> {
        let (address, identity) = match callee {
            Callee::Agent(node) => (node.control_address(), Identity::Node(node.id)),
            Callee::Coordinator(name) if *name == self.coordinators.own().name => return Ok(None),
            Callee::Coordinator(name) => {
                let known =
                    self.coordinators.others().into_iter().find(|it| it.member.name == *name);
                let gone =
                    || Problem::new(ProblemCode::Unavailable, "it is no coordinator any more");
                (known.ok_or_else(gone)?.member.peer_address, Identity::Coordinator)
            }
        };
        let client = Client::renewing(address, &identity, &self.credential);
        client.map(Some).map_err(|error| Problem::new(ProblemCode::Internal, error))
    }
}
