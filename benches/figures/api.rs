//! A connection to a coordinator, for figures that leave out the start of the CLI.

use std::path::Path;

use serde_json::value::RawValue;
use shared::api::plan::Intent;
use shared::api::requests::{Submission, WatchQuery};
use shared::api::status::OperationState;
use shared::base::ids::{EventId, OperationId, RequestId};
use shared::base::units::Period;
use shared::fleet_file::{self, NoAttachments};
use transport::client::Client;
use transport::pki::identity::{Credential, Identity};
use transport::routes::coordinator::{
    CreatePlan, GetStatus, ListSecrets, SubmitPlan, WatchOperation,
};

pub struct Api {
    runtime: tokio::runtime::Runtime,
    client: Client,
}

impl Api {
    pub fn of(state_dir: &Path) -> Self {
        let [ca, certificate, key] =
            ["ca.pem", "admin.pem", "admin.key"].map(|it| state_dir.join(it));
        let admin = Credential::read(&ca, &certificate, &key).unwrap();
        let settings = std::fs::read_to_string(state_dir.join("client.toml")).unwrap();
        let settings: toml::Table = settings.parse().unwrap();
        let address = settings["coordinator"].as_str().unwrap();
        Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
            client: Client::new(address, &Identity::Coordinator, &admin).unwrap(),
        }
    }

    pub fn plan(&self, file: &str) -> Box<RawValue> {
        let file =
            fleet_file::read("bench", file.as_bytes(), &Default::default(), &mut NoAttachments);
        let intent = Intent::Apply { file: file.unwrap(), prune: false, start_empty: false };
        self.runtime.block_on(self.client.execute(CreatePlan::request(&intent).verbatim())).unwrap()
    }

    pub fn submit(&self, plan: Box<RawValue>) -> OperationId {
        let submission =
            Submission { request: RequestId::from_bits(files::random::random_bits()), plan };
        let operation = self.client.execute(SubmitPlan::request(&submission));
        self.runtime.block_on(operation).unwrap().unwrap().id
    }

    pub fn await_success(&self, id: OperationId) {
        // No event is that late, so the answer comes when it ends.
        let query =
            WatchQuery { after: Some(EventId(999_999_999)), wait: Some(Period::seconds(10)) };
        loop {
            let operation = self
                .runtime
                .block_on(self.client.execute(WatchOperation::request(&id, &query)))
                .unwrap();
            if operation.state.has_ended() {
                return assert_eq!(operation.state, OperationState::Succeeded);
            }
        }
    }

    pub fn apply(&self, file: &str) {
        self.await_success(self.submit(self.plan(file)));
    }

    pub fn is_converged(&self) -> bool {
        #[derive(serde::Deserialize)]
        struct Status {
            converged: bool,
        }
        let status = self.runtime.block_on(self.client.execute(GetStatus::request().verbatim()));
        serde_json::from_str::<Status>(status.unwrap().get()).unwrap().converged
    }

    /// The question goes through the Fleet actor.
    pub fn answers(&self) -> bool {
        let secrets = self.client.execute(ListSecrets::request());
        self.runtime.block_on(secrets).is_ok()
    }
}

/// A service of the workload as it is on this machine, routed at `NAME.test`.
pub fn installed(name: &str, version: &str, replicas: usize) -> String {
    format!(
        "[service.{name}]\ncommand = [{:?}]\nreplicas = {replicas}\nenv.VERSION = {version:?}\n\
         health = \"/healthz\"\nroute = \"{name}.test\"\n",
        kit::workload()
    )
}
