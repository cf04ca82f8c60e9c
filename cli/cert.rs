//! The `cert` commands.

use clap::Subcommand;
use serde_json::json;
use shared::api::certificates::CertificateStatus;
use shared::spec::route::Host;

use crate::administrators;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::show::certificates::list;

#[derive(Subcommand)]
pub enum CertCommand {
    /// List the proxies' certificates, with their expiry and what is wrong with them
    Ls,
    /// Write an administrator's certificate and key to a folder, for curl and for this program
    Issue(crate::issue::IssueFlags),
    /// List the administrators that have, or had, certificates
    Admins,
    /// Make every certificate that an administrator has now stop working
    Revoke {
        administrator: shared::base::ids::TokenName,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Order a host's automatic certificate now, even during the pause after a failure
    Renew {
        host: Host,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}

pub async fn run(
    connection: &Connection,
    command: CertCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        CertCommand::Ls => {
            let all = connection.status().await?.certificates;
            output.say(if all.is_empty() { "No certificates.".into() } else { list(&all) });
            output.document(&json!({ "certificates": all }));
        }
        CertCommand::Issue(flags) => crate::issue::run(connection, flags, output).await?,
        CertCommand::Admins => administrators::list(connection, output).await?,
        CertCommand::Revoke { administrator, .. } => {
            administrators::revoke(connection, administrator, output).await?
        }
        CertCommand::Renew { host, .. } => {
            let path = format!("/v1/certificates/{host}/renew");
            let certificate: CertificateStatus = connection.post(&path, &()).await?;
            output.say(format_args!(
                "A certificate for {host} is being ordered. `tidewall cert ls` shows how that goes."
            ));
            output.document(&certificate);
        }
    }
    Ok(())
}
