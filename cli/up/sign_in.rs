//! Gives this machine a context for the fleet.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use coordinator::{CLIENT_FILE, client_settings};
use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::ids::{FleetId, FleetName};
use transport::client::address_list::Addresses;
use transport::routes::coordinator::GetStatus;

use super::plan::Fleet;
use super::steps;
use crate::connection::{ClientSettings, Connection};
use crate::contexts::{self, Contexts};
use crate::failure::Failure;
use crate::ssh::Destination;
use crate::ssh::shell::Shell;

const ORIGIN_FILE: &str = "origin.json";
const CREDENTIAL_FILES: [&str; 3] = ["ca.pem", "admin.key", "admin.pem"];
/// For a port that a firewall may hide.
const TRY: Duration = Duration::from_secs(5);

/// What `up` notes in a context that it has made.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub fleet: FleetId,
    /// The coordinator's.
    pub host: Destination,
}

impl Origin {
    pub fn of(contexts: &Contexts, name: &FleetName) -> Option<Self> {
        disk::load(&contexts.folder(name).join(ORIGIN_FILE)).ok()?.filter(|_| contexts.has(name))
    }

    pub fn all(contexts: &Contexts) -> impl Iterator<Item = (FleetName, Self)> {
        contexts
            .names()
            .into_iter()
            .filter_map(|name| Some((name.clone(), Self::of(contexts, &name)?)))
    }
}

pub struct SignIn {
    pub context: FleetName,
    /// It then becomes the current one too.
    pub is_new: bool,
    /// The one that is current until then.
    pub displaces: Option<FleetName>,
}

impl SignIn {
    /// `lead` is the name of the coordinator's node, for a fleet that has none itself.
    pub fn plan(contexts: &Contexts, asked: Option<&FleetName>, fleet: &Fleet, lead: &str) -> Self {
        let known =
            || Origin::all(contexts).find(|(_, it)| Some(it.fleet) == fleet.id).map(|it| it.0);
        let stem: String =
            fleet.name.as_ref().map_or(lead, FleetName::as_str).chars().take(60).collect();
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut names = [stem.clone()].into_iter().chain(numbered).filter_map(|it| it.parse().ok());
        let free =
            || names.find(|it: &FleetName| it.as_str() != contexts::DEFAULT && !contexts.has(it));
        let context =
            asked.cloned().or_else(known).or_else(free).expect("there are enough numbers");
        let displaces = contexts.current().ok().filter(|current| contexts.has(current));
        Self { is_new: !contexts.has(&context), context, displaces }
    }

    /// A context that works is left as it is.
    pub async fn carry_out(
        &self,
        contexts: &Contexts,
        lead: &mut Shell,
        host: &Destination,
        address: SocketAddr,
    ) -> anyhow::Result<Connection> {
        if !self.is_new
            && let Ok((connection, fleet)) = try_out(&contexts.file(&self.context)).await
            && Origin::of(contexts, &self.context).is_some_and(|origin| origin.fleet == fleet)
        {
            return Ok(connection);
        }
        let folder = contexts.folder(&self.context);
        disk::create_private_dir(&folder)?;
        let write = |name: &str, text: &str| {
            disk::replace(&folder.join(name), text.as_bytes(), Survives::PowerLoss)
        };
        for name in CREDENTIAL_FILES {
            write(name, &steps::read_coordinator_file(lead, name).await?)?;
        }
        let own: ClientSettings =
            toml::from_str(&steps::read_coordinator_file(lead, CLIENT_FILE).await?)?;
        let own =
            Addresses::any_of(own.coordinator.all()).context("its client.toml names no address")?;

        let direct = if own.are_several() { own.clone() } else { address.into() };
        let tunnelled = format!("{}ssh = \"{host}\"\n", client_settings(own, Path::new("")));
        let mut problem = anyhow!("there is no way to the coordinator");
        for settings in [client_settings(direct, Path::new("")), tunnelled] {
            let draft = tempfile::NamedTempFile::new_in(&folder)?;
            std::fs::write(&draft, &settings)?;
            match try_out(draft.path()).await {
                Ok((connection, fleet)) => {
                    disk::save(
                        &folder.join(ORIGIN_FILE),
                        &Origin { fleet, host: host.clone() },
                        Survives::PowerLoss,
                    )?;
                    write(CLIENT_FILE, &settings)?;
                    if self.is_new {
                        contexts.make_current(&self.context).map_err(Failure::into_error)?;
                    }
                    return Ok(connection);
                }
                Err(error) => problem = error,
            }
        }
        Err(problem
            .context(format!("the coordinator answers neither at {address} nor through SSH")))
    }
}

async fn try_out(settings: &Path) -> anyhow::Result<(Connection, FleetId)> {
    let connection = Connection::open(Some(settings)).map_err(Failure::into_error)?;
    let status = connection.client.execute(GetStatus::request().timeout(TRY)).await?;
    Ok((connection, status.fleet))
}
